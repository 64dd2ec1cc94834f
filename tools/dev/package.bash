# Part of ./dev: makes what users install, and tests it.

# build_wheel PYTHON: sets `wheel` to the file, and `wheel_tools` to that Python's build tools.
build_wheel() {
  need_packages "${build_packages[@]}"
  local tag folder cuda
  tag=$("$1" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
  folder=$root/build-wheel-$tag
  wheel_tools=$folder/env/bin
  [[ -x $wheel_tools/pip ]] || "$1" -m venv "$folder/env"
  "$wheel_tools/pip" install --quiet --requirement "$root/requirements-wheel.txt"
  mapfile -t cuda < <(cuda_settings)
  [[ -n $(find_nvcc) ]] || say "No nvcc, so this wheel has NO CUDA path; see ./dev setup-cuda"
  say "Building the wheel for $tag"
  rm -rf "$folder/plain" "$root"/dist/farstep-*-"$tag"-*.whl
  CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$(parallel_jobs) \
    "$wheel_tools/pip" wheel --quiet --no-deps --no-build-isolation --wheel-dir "$folder/plain" \
    --config-settings "build-dir=$folder" "${cuda[@]/#/--config-settings=cmake.define.}" "$root"
  # Adds gRPC and the other libraries of the distribution's.
  PATH=$wheel_tools:$PATH auditwheel repair --wheel-dir "$root/dist" "$folder"/plain/*.whl
  wheel=$(echo "$root"/dist/farstep-*-"$tag"-*.whl)
}

command_wheel() {
  (($# <= 1)) || die "wheel takes at most one argument, a Python interpreter"
  build_wheel "${1:-/usr/bin/python3}"
  echo "$wheel"
}

command_test_install() {
  need_packages "${build_packages[@]}" git
  need_requirements requirements.txt requirements-dev.txt
  need_bare_system
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  /usr/bin/python3 -m venv env
  # Borrows PyTorch. Python reads no .pth file in a borrowed folder, so the source tree stays hidden.
  local borrowed site
  borrowed=$("$venv/bin/pip" show torch | sed -n 's/^Location: //p')
  for site in env/lib/python3*/site-packages; do
    echo "$borrowed" >"$site/borrowed.pth"
  done
  say "Installing the last commit with pip"
  # pip's clone is built at the same relative paths as the checkout, so the compiler cache hits.
  TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build \
    CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$(parallel_jobs) \
    env/bin/pip install --quiet "git+file://${root// /%20}"
  env/bin/python -I "$root/tools/check_install.py"
  build_wheel /usr/bin/python3
  say "Installing the wheel on a system with no compiler and no gRPC"
  "$root/tools/check_wheel.sh" "$wheel" "$bare_system" "$borrowed"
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

# Sets `python` to the interpreter that the bundle is for.
command_gpu_bundle() {
  need_nvcc
  python=$cache/python3.12/bin/python
  if [[ -f /usr/include/python3.12/Python.h ]]; then
    python=/usr/bin/python3.12
  else
    need_conda python3.12 python=3.12
  fi
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  local cuda
  mapfile -t cuda < <(cuda_settings)
  configure build FARSTEP_TESTS=ON FARSTEP_CUDA_ARCH=all-major "${cuda[@]}"
  report_cuda
  compile build gpu_test simulated_gpu train_nccl
  build_wheel "$python"
  PATH=$wheel_tools:$PATH python "$root/tools/make_gpu_bundle.py" --wheel "$wheel" \
    --build "$root/build"
}

command_test_gpu_bundle() {
  command_gpu_bundle
  local host=$cache/gpu-host
  [[ -x $host/bin/pip ]] || "$python" -m venv "$host"
  say "Installing requirements-gpu-host.txt into $host"
  "$host/bin/pip" install --quiet --requirement "$root/requirements-gpu-host.txt"
  "$host/bin/python" "$root/dist/gpu-bundle/run" --simulate
}
