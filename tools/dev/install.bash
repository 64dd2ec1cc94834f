# Part of ./dev: installs what the other parts need.

readonly build_packages=(
  build-essential ccache cmake ninja-build pkg-config python3-dev python3-venv
  libabsl-dev libcli11-dev libgrpc++-dev libhwloc-dev libhwy-dev libjemalloc-dev
  libmicrohttpd-dev libprotobuf-dev libspdlog-dev libssl-dev libucx-dev liburing-dev libxxhash-dev
  nlohmann-json3-dev protobuf-compiler prometheus-cpp-dev
)
test_packages=(git iproute2 libgmock-dev libgtest-dev openssl procps)
if [[ $HOSTTYPE == x86_64 ]]; then test_packages+=(g++-aarch64-linux-gnu qemu-user); fi
readonly lint_packages=(clang clang-format clang-tidy git shellcheck)

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    command -v sudo >/dev/null || die "no sudo here; as root, run: $*"
    sudo "$@"
  fi
}

need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu; assuming that the equivalents of these are installed: $*"
    return
  fi
  local installed package missing=()
  installed=$(dpkg-query -W -f '<${Package} ${db:Status-Status}>' "$@" 2>/dev/null || true)
  for package; do
    [[ $installed == *"<$package installed>"* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || command -v sudo >/dev/null ||
    die "no sudo here; as root, run: apt-get install ${missing[*]}"
  say "Installing ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# Installs each requirements file into .venv, which keeps a copy to tell when the file has changed.
need_requirements() {
  if [[ ! -x $venv/bin/pip ]]; then
    say "Creating .venv; PyTorch is a large download, so expect a few minutes"
    # The system's Python, because python3-dev holds its headers.
    /usr/bin/python3 -m venv "$venv"
  fi
  local file
  for file; do
    if cmp -s "$root/$file" "$venv/$file"; then continue; fi
    say "Installing $file into .venv"
    "$venv/bin/pip" install --requirement "$root/$file" | sed -u '/^Requirement already/d'
    cp "$root/$file" "$venv/$file"
  done
}

# need_stack NAME: makes $cache/stacks/NAME, an environment with requirements-NAME.txt alone.
need_stack() {
  local folder=$cache/stacks/$1 file=$root/requirements-$1.txt
  if cmp -s "$file" "$folder/requirements.txt"; then return; fi
  say "Installing requirements-$1.txt into $folder"
  # uv unpacks PyTorch far faster than pip, and once for all environments that share it.
  "$venv/bin/uv" venv --quiet --clear --python /usr/bin/python3 "$folder"
  "$venv/bin/uv" pip install --quiet --cache-dir "$cache/uv" --python "$folder/bin/python" \
    --requirement "$file"
  cp "$file" "$folder/requirements.txt"
}

# need_conda NAME PACKAGE...: installs what the distribution lacks into $cache/NAME.
need_conda() {
  local folder=$cache/$1
  if cmp -s "$folder/packages" <<<"${*:2}"; then return; fi
  command -v micromamba >/dev/null ||
    die "this needs packages from conda-forge; install micromamba, which fetches from there"
  say "Installing packages from conda-forge into $folder"
  rm -rf "$folder"
  # The wheel takes licences from the unpacked packages, so they have to last as long as the folder.
  CONDA_PKGS_DIRS=$cache/conda micromamba create --yes --quiet --prefix "$folder" \
    --override-channels --channel conda-forge "${@:2}"
  echo "${*:2}" >"$folder/packages"
}

# Sets `bare_system` to an archive of this distribution with little but apt, Python and systemd.
need_bare_system() {
  need_packages bubblewrap mmdebstrap
  local release file sources=()
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  bare_system=$cache/bare-$release.tar
  if [[ -f $bare_system ]]; then return; fi
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/{debian,ubuntu}.sources; do
    if grep -qs '^[^#]' "$file"; then sources+=("$file"); fi
  done
  say "Making a bare system in $bare_system"
  mkdir -p "$cache"
  as_root mmdebstrap --quiet --variant=apt --include=dbus,python3-venv,systemd-sysv --format=tar \
    "$release" - "${sources[@]}" >"$bare_system.$$"
  mv "$bare_system.$$" "$bare_system"
}

command_setup() {
  need_packages "${build_packages[@]}" "${test_packages[@]}" "${lint_packages[@]}"
  need_requirements requirements.txt requirements-dev.txt
}

command_setup_cuda() {
  need_packages "${build_packages[@]}"
  need_requirements
  say "Installing requirements-cuda.txt into .venv-cuda"
  "$venv/bin/pip" install --quiet --no-deps --upgrade --target "$own_cuda" \
    --requirement "$root/requirements-cuda.txt"
}
