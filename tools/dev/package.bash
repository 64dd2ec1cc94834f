# Part of ./dev: tests pip's install from source, and makes and tests the server's package.

# Sets `scratch` to a temporary folder. Its env/ has no Farstep, but sees `borrowed`, the folder of
# .venv's packages. Python reads no .pth file in a borrowed folder, so the source tree stays hidden.
make_scratch_env() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  /usr/bin/python3 -m venv "$scratch/env"
  borrowed=$("$venv/bin/pip" show torch | sed -n 's/^Location: //p')
  local site
  for site in "$scratch"/env/lib/python3*/site-packages; do
    echo "$borrowed" >"$site/borrowed.pth"
  done
}

command_test_install() {
  need_packages "${build_packages[@]}" git
  need_requirements requirements.txt requirements-dev.txt
  make_scratch_env
  cd "$scratch"
  say "Installing the last commit with pip"
  # pip's clone is built at the same relative paths as the checkout, so the compiler cache hits.
  TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build \
    CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$(parallel_jobs) \
    env/bin/pip install --quiet "git+file://${root// /%20}"
  env/bin/python -I "$root/tools/check_install.py"
}

command_deb() {
  need_packages "${build_packages[@]}"
  configure build >&2
  compile build farstep_cli >&2
  "$root/tools/make_deb.sh" "$root/build/bin/farstep" "$root/dist"
}

command_test_deploy() {
  need_conda deploy docker-compose=5.5.1 kubernetes-helm=4.2.0
  need_packages "${build_packages[@]}" buildah iproute2 lintian openssl procps \
    systemd-container
  need_requirements requirements.txt requirements-dev.txt requirements-deploy.txt
  need_bare_system
  build_product
  local deb
  deb=$("$root/tools/make_deb.sh" "$root/build/bin/farstep" "$root/dist")
  cd "$root"
  # Root leaves no files of its own in the checkout.
  as_root env "PATH=$venv/bin:$cache/deploy/bin:$PATH:/usr/sbin" PYTHONDONTWRITEBYTECODE=1 \
    pytest -p no:cacheprovider tests/deploy "--deb=$deb" "--bare-system=$bare_system" "$@"
}
