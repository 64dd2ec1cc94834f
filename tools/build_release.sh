#!/usr/bin/env bash
# Usage: build_release.sh COMMIT PYTHON
# Prints a folder with that commit's sources, whose client/python holds its package, ready for PYTHON
# to import, and whose build/bin holds its command. Builds only what is missing.
set -euo pipefail

commit=$1 python=$2
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
folder=${XDG_CACHE_HOME:-$HOME/.cache}/farstep/released-$commit
module=_native$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')

mkdir -p "$folder"
exec {lock}<"$folder"
flock "$lock"
if [[ ! -f $folder/client/python/farstep/$module || ! -f $folder/build/bin/farstep ]]; then
  git -C "$root" archive "$commit" | tar -x -C "$folder"
  export CCACHE_BASEDIR=$folder CCACHE_NOHASHDIR=1
  # Not optimized: the tests' models are tiny, and compiling is what takes the time.
  cmake -S "$folder" -B "$folder/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS=-DNDEBUG -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DFARSTEP_CUDA=OFF \
    -DFARSTEP_UCX=OFF -DFARSTEP_PYTHON=ON "-DPython_EXECUTABLE=$python" >&2
  cmake --build "$folder/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}" \
    --target farstep_native farstep_cli >&2
  # Last, so that an interrupted build is not taken for a whole one.
  ln -f "$folder/build/python/$module" "$folder/client/python/farstep/"
fi
echo "$folder"
