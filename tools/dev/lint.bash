# Part of ./dev: runs the linters and formatters.

failed_linters=()

# on_files PATTERN... -- COMMAND...: runs the command on the matching files that git does not ignore.
on_files() {
  local patterns=() files=() file
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  while IFS= read -rd '' file; do
    if [[ -f $file ]]; then files+=("$file"); fi
  done < <(git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}")
  ((${#files[@]} > 0)) || die "git lists no file that matches ${patterns[*]}"
  "${@:2}" "${files[@]}"
}

clang_format() { on_files '*.h' '*.cc' '*.cu' '*.proto' -- clang-format "$@"; }

# run_linter NAME COMMAND...
run_linter() {
  say "$1"
  "${@:2}" || failed_linters+=("$1")
}

report_linters() {
  ((${#failed_linters[@]} == 0)) ||
    die "failed: ${failed_linters[*]} (./dev format mends formatting)"
}

run_quick_linters() {
  run_linter clang-format clang_format --dry-run --Werror
  run_linter shellcheck on_files dev .ci/run '*.sh' '*.sbatch' 'deploy/debian/p*' -- \
    shellcheck --external-sources --check-sourced
  run_linter ruff-format in_venv ruff format --check --quiet
  run_linter ruff in_venv ruff check --quiet
  run_linter layers in_venv python tools/check_layers.py
  run_linter private-names in_venv python tools/check_private_names.py
  run_linter mypy in_venv mypy
}

command_lint() {
  command_setup
  # clang-tidy needs the generated headers, and Ninja's record of what each file includes.
  build_all
  cd "$root"
  run_quick_linters
  run_linter clang-tidy in_venv python tools/tidy.py --build build --cache "$cache/tidy" \
    --jobs "$(parallel_jobs)"
  report_linters
}

command_format() {
  command_setup
  cd "$root"
  clang_format -i
  in_venv ruff check --quiet --select I --fix
  in_venv ruff format --quiet
}
