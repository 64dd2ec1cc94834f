# Part of ./dev: configures and compiles.

core_count() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }

# One job per core, as far as memory allows: a file that includes gRPC can take 1.5 GiB to compile.
parallel_jobs() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local cores bytes file limit fit
  cores=$(core_count)
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes}; do
    [[ -r $file ]] || continue
    limit=$(<"$file")
    if [[ $limit != max ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  fit=$((bytes / (1536 << 20)))
  echo $((fit < 1 ? 1 : fit < cores ? fit : cores))
}

# configure FOLDER NAME=VALUE...: runs CMake unless the folder already has these settings.
configure() {
  local folder=$root/$1 setting
  local settings=(CMAKE_CXX_COMPILER_LAUNCHER=ccache "${@:2}")
  for setting in "${settings[@]}"; do
    if [[ ! -f $folder/build.ninja ]] ||
      ! grep -qxF "$setting" <(sed 's/:[A-Z]*=/=/' "$folder/CMakeCache.txt"); then
      cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING "${settings[@]/#/-D}"
      return
    fi
  done
}

# compile FOLDER TARGET...
compile() { cmake --build "$root/$1" --parallel "$(parallel_jobs)" --target "${@:2}"; }

# Links, not copies, so that .venv follows every edit and rebuild.
link_into_venv() {
  local site
  for site in "$venv"/lib/python3*/site-packages; do
    echo "$root/client/python" >"$site/farstep.pth"
  done
  ln -sfr "$root"/build/python/_native*.so "$root/client/python/farstep/"
  ln -sfr "$root/build/bin/farstep" "$venv/bin/"
}

# Prints nvcc's path, or nothing. FARSTEP_CUDA=OFF hides it.
find_nvcc() {
  [[ ${FARSTEP_CUDA:-} != OFF ]] || return 0
  PATH=$own_cuda/nvidia/cu13/bin:${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin \
    command -v nvcc || true
}

# The CUDA path and the simulated GPU both need CUDA's headers.
need_nvcc() {
  [[ ${FARSTEP_CUDA:-} != OFF ]] || die "this needs the CUDA path; unset FARSTEP_CUDA"
  [[ -n $(find_nvcc) ]] || command_setup_cuda
}

# Prints CMake's settings, one a line. Where there is an nvcc, the CUDA code has to compile.
cuda_settings() {
  local nvcc
  nvcc=$(find_nvcc)
  if [[ -z $nvcc ]]; then
    echo FARSTEP_CUDA=OFF
  else
    printf '%s\n' FARSTEP_CUDA=ON "FARSTEP_NVCC=$nvcc"
  fi
}

report_cuda() {
  if [[ -z $(find_nvcc) ]]; then
    say "No nvcc, so the CUDA code was NOT compiled; ./dev setup-cuda installs one"
  elif ! grep -q train_nccl "$root/build/build.ninja"; then
    say "No NCCL, so examples/nccl was NOT compiled; ./dev setup-cuda installs it"
  fi
}

build_product() {
  configure build FARSTEP_PYTHON=ON "Python_EXECUTABLE=$venv/bin/python"
  compile build farstep_cli farstep_native
  link_into_venv
}

configure_all() {
  local cuda
  mapfile -t cuda < <(cuda_settings)
  configure build FARSTEP_PYTHON=ON "Python_EXECUTABLE=$venv/bin/python" FARSTEP_TESTS=ON "${cuda[@]}"
}

build_all() {
  configure_all
  compile build all
  link_into_venv
  report_cuda
}

build_sanitize() {
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  local cuda
  mapfile -t cuda < <(cuda_settings)
  configure build-sanitize FARSTEP_TESTS=ON FARSTEP_PYTHON=OFF FARSTEP_SANITIZE=address,undefined \
    "${cuda[@]}"
  compile build-sanitize farstep_tests
}

build_races() {
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  configure build-races FARSTEP_TESTS=ON FARSTEP_PYTHON=OFF FARSTEP_SANITIZE=thread FARSTEP_CUDA=OFF
  compile build-races server_test client_test
}

command_build() {
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  need_requirements requirements.txt requirements-dev.txt
  build_all
}

command_build_sanitized() {
  build_sanitize
  build_races
}
