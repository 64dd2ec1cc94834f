#!/usr/bin/env bash
# check_wheel.sh WHEEL SYSTEM PACKAGES [FLAG...]: installs the wheel in SYSTEM, the archive of a root
# file system, and runs check_install.py there with the FLAGs. Of this host it sees only PACKAGES, a
# folder that holds PyTorch, grpcio, protobuf and pyarrow.
set -euo pipefail

wheel=$1
system=$(mktemp -d)
trap 'rm -rf "$system"' EXIT
tar --extract --file "$2" --directory "$system" --exclude './dev/*'
cp "$wheel" "$(dirname "${BASH_SOURCE[0]}")/check_install.py" "$system/opt/"
packages=$3

inside() {
  bwrap --bind "$system" / --ro-bind "$packages" /opt/borrowed --dev /dev --proc /proc \
    --ro-bind /sys /sys --unshare-pid --unshare-net --die-with-parent --chdir /tmp \
    --clearenv --setenv PATH /usr/bin --setenv HOME /tmp --setenv USER trainer "$@"
}

# PACKAGES has pip, and a new environment's own setuptools would be too old for PyTorch.
inside python3 -m venv --without-pip /opt/env
for site in "$system"/opt/env/lib/python3*/site-packages; do
  echo /opt/borrowed >"$site/borrowed.pth"
done
inside /opt/env/bin/python -m pip install --quiet --no-index "/opt/$(basename "$wheel")"
for order in first last; do
  inside /opt/env/bin/python -I /opt/check_install.py --bare --neighbours "$order" "${@:4}"
done
