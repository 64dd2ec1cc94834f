# Part of ./dev: makes and tests the portable wheel, and the GPU bundle that carries it.

readonly manylinux=$cache/manylinux
# What depends on the versions of gRPC, OpenSSL and the other libraries.
readonly wheel_tests=(
  cli/test_{command,doctor,monitoring}.py server/test_{access,floods,grpc,spill}.py
  job/test_{checkpoints,failures,interrupts,moves,shortages,transports}.py
  released/test_released_{client,files}.py
)

# build_wheel PYTHON: takes an interpreter or a version such as 3.12. Sets `wheel` to the file,
# `conda_python` to a conda environment with that version, and `wheel_tools` to its build tools.
build_wheel() {
  [[ $HOSTTYPE == x86_64 ]] || die "the portable wheel is for x86-64; here, use pip install ."
  local version=$1 tag folder packages cuda settings
  if [[ $version != 3.* ]]; then
    command -v "$1" >/dev/null || die "'$1' is neither a Python interpreter nor a version like 3.12"
    version=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  fi
  [[ $version =~ ^3\.[1-9][0-9]$ ]] || die "the wheel is for Python 3.10 or newer, not '$version'"
  need_packages build-essential ccache cmake ninja-build
  [[ ${FARSTEP_CUDA:-} == OFF ]] || need_nvcc
  mapfile -t packages < <(grep '^[^#]' "$root/tools/wheel/conda-packages.txt")
  need_conda manylinux --no-deps "${packages[@]}"
  # The headers of the distribution's Python lead to those of its glibc.
  need_conda "python$version" "python=$version"
  conda_python=$cache/python$version

  tag=cp${version/./}
  folder=$root/build-wheel-$tag
  wheel_tools=$folder/env/bin
  # CMake keeps the compiler and the libraries that it has once found.
  if ! cmp -s "$manylinux/packages" "$folder/packages"; then
    rm -rf "$folder"
    "$conda_python/bin/python" -m venv "$folder/env"
    ln -s "$manylinux/bin/patchelf" "$wheel_tools/"
    cp "$manylinux/packages" "$folder/"
  fi
  "$wheel_tools/pip" install --quiet --requirement "$root/requirements-wheel.txt"

  mapfile -t cuda < <(cuda_settings)
  settings=("${cuda[@]}" FARSTEP_UCX=ON "FARSTEP_CONDA=$manylinux"
    "CMAKE_TOOLCHAIN_FILE=$root/cmake/manylinux.cmake")
  say "Building the wheel for Python $version"
  rm -rf "$folder/plain" "$root"/dist/farstep-*-"$tag"-*.whl
  CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$(parallel_jobs) \
    "$wheel_tools/pip" wheel --quiet --no-deps --no-build-isolation --wheel-dir "$folder/plain" \
    --config-settings "build-dir=$folder" "${settings[@]/#/--config-settings=cmake.define.}" "$root"
  PATH=$wheel_tools:$PATH python "$root/tools/wheel/repair.py" --conda "$manylinux" \
    --out "$root/dist" "$folder"/plain/*.whl
  wheel=$(echo "$root"/dist/farstep-*-"$tag"-*.whl)
}

command_wheel() {
  (($# <= 1)) || die "wheel takes at most one argument, a Python interpreter or version"
  build_wheel "${1:-/usr/bin/python3}"
  echo "$wheel"
}

command_test_wheel() {
  need_nvcc
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  need_requirements requirements.txt requirements-dev.txt
  need_bare_system
  # The versions of RHEL 8.
  need_conda old-system --no-deps sysroot_linux-64=2.28 libgcc-ng=8.5.0 libstdcxx-ng=8.5.0 \
    libzlib=1.2.11
  build_wheel /usr/bin/python3
  make_scratch_env

  say "Installing the wheel on this distribution, with no compiler and no gRPC"
  "$root/tools/check_wheel.sh" "$wheel" "$bare_system" "$borrowed"
  say "Installing the wheel on a system with glibc 2.28, GCC 8's libstdc++ and no compiler"
  "$root/tools/wheel/make_old_system.sh" "$cache/old-system" "$conda_python" "$scratch/old.tar"
  "$root/tools/check_wheel.sh" "$wheel" "$scratch/old.tar" "$borrowed" \
    --loads=/lib64/{libc-2.28.so,libstdc++.so.6.0.25}

  say "Running tests against the wheel"
  "$scratch/env/bin/pip" install --quiet --no-index --no-deps "$wheel"
  cd "$root"
  local with_wheel=(env -u PYTHONPATH "PATH=$scratch/env/bin:$PATH")
  if (($# > 0)); then
    "${with_wheel[@]}" python -m pytest "${in_parallel[@]}" "$@"
    return
  fi
  "${with_wheel[@]}" python -m pytest "${in_parallel[@]}" "${wheel_tests[@]/#/tests/python/}"
  configure_all
  compile build simulated_gpu
  "${with_wheel[@]}" tests/simulated_gpu/run python -m pytest -m gpu \
    tests/python/gpu/test_gpu_steps.py
}

command_gpu_bundle() {
  need_nvcc
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  local cuda
  mapfile -t cuda < <(cuda_settings)
  configure build FARSTEP_TESTS=ON FARSTEP_CUDA_ARCH=all-major "${cuda[@]}"
  report_cuda
  compile build gpu_test simulated_gpu train_nccl
  build_wheel 3.12
  PATH=$wheel_tools:$PATH python "$root/tools/make_gpu_bundle.py" --wheel "$wheel" \
    --build "$root/build"
}

command_test_gpu_bundle() {
  command_gpu_bundle
  local host=$cache/gpu-host
  [[ -x $host/bin/pip ]] || "$conda_python/bin/python" -m venv "$host"
  say "Installing requirements-gpu-host.txt into $host"
  "$host/bin/pip" install --quiet --requirement "$root/requirements-gpu-host.txt"
  "$host/bin/python" "$root/dist/gpu-bundle/run" --simulate
}
