#!/usr/bin/env bash
# Prints the folder that holds prometheus and promtool. Unless they are on the PATH, it first unpacks
# the distribution's packages into the cache, since installing them would start a daemon.
set -euo pipefail

if installed=$(command -v promtool) && [[ -x ${installed%/*}/prometheus ]]; then
  echo "${installed%/*}"
  exit
fi

readonly folder=${XDG_CACHE_HOME:-$HOME/.cache}/farstep/prometheus
if [[ ! -d $folder ]]; then
  mkdir -p "${folder%/*}"
  scratch=$(mktemp -d "$folder.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  # Newer releases have promtool in a package of its own.
  packages=(prometheus)
  if [[ $(apt-cache depends prometheus) == *promtool* ]]; then packages+=(promtool); fi
  apt-get download -qq "${packages[@]}" >&2
  for package in ./*.deb; do dpkg-deb -x "$package" unpacked; done
  # Another checkout may have been quicker.
  mv -T unpacked "$folder" || [[ -d $folder ]]
fi
echo "$folder/usr/bin"
