# Part of ./dev: runs the demos, tests and benchmarks of the checkout.

readonly core_tests=(
  optim parameters project docs/test_{links,reference}.py released/test_released_{files,interface}.py
)
# One pytest process per core, up to four. A file's tests stay together, and share their set-up.
readonly in_parallel=(--numprocesses=logical --maxprocesses=4 --dist=loadfile)

run_ctest() {
  ctest --test-dir "$root/$1" --parallel "$(parallel_jobs)" --timeout 600 --no-tests=error \
    --output-on-failure --progress "${@:2}"
}

simulated() { in_venv "$root/tests/simulated_gpu/run" "$@"; }

on_gpu() {
  if in_venv python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    in_venv "$@"
  else
    say "PyTorch sees no GPU, so this runs on simulated ones"
    simulated "$@"
  fi
}

command_demo() {
  need_packages "${build_packages[@]}"
  need_requirements requirements.txt
  build_product
  in_venv python "$root/examples/demo.py" "$@"
}

command_demo_gpu() {
  need_nvcc
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  need_requirements requirements.txt
  configure_all
  compile build farstep_cli farstep_native simulated_gpu
  link_into_venv
  on_gpu python "$root/examples/demo.py" --device cuda "$@"
}

command_test() {
  [[ ${FARSTEP_CUDA:-} == OFF ]] || need_nvcc
  command_build
  run_ctest build
  cd "$root"
  in_venv pytest "${in_parallel[@]}" "$@"
  if (($# == 0)) && [[ -n $(find_nvcc) ]]; then simulated pytest "${in_parallel[@]}" -m gpu; fi
  report_cuda
}

command_check() {
  command_setup
  build_all
  cd "$root"
  run_quick_linters
  report_linters
  run_ctest build --label-exclude 'emulated|slow'
  (($# > 0)) || set -- "${core_tests[@]/#/tests/python/}"
  in_venv pytest "${in_parallel[@]}" --quiet "$@"
}

command_test_gpu() {
  need_nvcc
  command_build
  cd "$root"
  on_gpu pytest -m gpu "$@"
}

command_test_large() {
  command_build
  cd "$root"
  in_venv pytest -m large "$@"
}

# check_count NAME [N]
check_count() {
  [[ $# -le 2 && ${2:-1} =~ ^[1-9][0-9]{0,8}$ ]] || die "$1 takes one number, of at least 1"
}

command_test_kills() {
  check_count test-kills "$@"
  command_build
  cd "$root"
  FARSTEP_KILLS=${1:-200} in_venv pytest --timeout=0 --capture=tee-sys \
    tests/python/replicas/test_many_kills.py
}

command_simulate() {
  check_count simulate "$@"
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  need_requirements requirements.txt
  configure_all
  compile build simulation_test
  local total=${1:-100000} first=${FARSTEP_FIRST_SCHEDULE:-1} parts count
  for ((parts = $(core_count); total > 0; parts--, total -= count, first += count)); do
    count=$(((total + parts - 1) / parts))
    echo "FARSTEP_FIRST_SCHEDULE=$first FARSTEP_SCHEDULES=$count" \
      "build/tests/simulation_test --gtest_filter=*Every*"
  done | (cd "$root" && GTEST_BRIEF=1 xargs --max-args=4 --max-procs=0 env) ||
    die "a schedule failed; FARSTEP_FIRST_SCHEDULE=SEED ./dev simulate 1 shows its log"
}

command_test_oldest() {
  command_build
  need_stack oldest
  cd "$root"
  PATH=$cache/stacks/oldest/bin:$root/build/bin:$PATH PYTHONPATH=$root/client/python \
    pytest @tests/python/oldest.txt "$@"
}

command_test_tools() {
  command_build
  need_stack llamafactory
  need_stack axolotl
  cd "$root"
  FARSTEP_TEST_STACKS=$cache/stacks in_venv pytest -m tools tests/python/run/test_tools.py \
    tests/python/frameworks/test_libraries.py "$@"
}

command_test_rdma() {
  [[ $HOSTTYPE == x86_64 ]] || die "the guest is x86-64, and runs this host's programs"
  command_build
  need_packages busybox-static kmod qemu-system-x86
  local kernel=$cache/kernel
  if [[ ! -d $kernel ]]; then
    local package
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    [[ -n $package ]] || die "the guest needs Debian's kernel; unpack its package into $kernel"
    say "Unpacking $package into $kernel, without installing it"
    rm -rf "$kernel.part"
    mkdir -p "$kernel.part"
    (cd "$kernel.part" && apt-get download -qq "$package" && dpkg-deb -x ./*.deb . && rm ./*.deb)
    mv "$kernel.part" "$kernel"
  fi
  PATH=$PATH:/usr/sbin:/sbin in_venv python "$root/tools/rdma_guest.py" --build "$root/build" \
    --kernel "$kernel"
}

command_sanitize() {
  build_sanitize
  # ./dev test runs ten times as many schedules.
  FARSTEP_SCHEDULES=${FARSTEP_SCHEDULES:-200} UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1} \
    run_ctest build-sanitize "$@"
}

command_races() {
  build_races
  # The sanitizer cannot see into the distribution's gRPC, and needs a predictable address space.
  local unseen='*Grpc*:*Shm*:*Ucx*' tests=$root/build-races/tests
  printf '%s\0--gtest_filter=%s\0' \
    "$tests/client_test" "-$unseen:SchedulesTest.*" \
    "$tests/client_test" "SchedulesTest.*-$unseen" \
    "$tests/server_test" "-$unseen" |
    FARSTEP_SCHEDULES=${FARSTEP_SCHEDULES:-100} GTEST_BRIEF=1 \
      TSAN_OPTIONS="halt_on_error=1 suppressions='$root/tests/races.supp'" \
      xargs --null --max-args=2 --max-procs="$(parallel_jobs)" setarch --addr-no-randomize
}

command_fuzz() {
  need_packages "${build_packages[@]}" "${test_packages[@]}" clang libclang-rt-dev
  CXX=clang++ configure build-fuzz FARSTEP_TESTS=ON FARSTEP_PYTHON=OFF FARSTEP_CUDA=OFF \
    FARSTEP_SANITIZE=fuzzer-no-link,address,undefined
  compile build-fuzz frame_fuzzer checkpoint_fuzzer delta_fuzzer
  cd "$root"
  local name
  for name in frame checkpoint delta; do
    mkdir -p "build-fuzz/corpus/$name"
    "build-fuzz/tests/fuzz/${name}_fuzzer" -max_total_time="${1:-60}" -verbosity=0 \
      -print_final_stats=1 -artifact_prefix=build-fuzz/ "build-fuzz/corpus/$name" tests/data/format-1
  done
}

command_bench() {
  command_build
  in_venv python "$root/bench/run.py" "$@"
}
