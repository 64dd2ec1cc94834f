#include "cli/python.h"

#include <spawn.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "common/base/status.h"

namespace farstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;
constexpr const char* kFix =
    "install it with pip, and run the `farstep` command of that environment";

// Python would look for modules in the current folder first, which may be a stranger's checkpoint.
constexpr const char* kProgram = R"(
import sys
sys.path[:] = filter(None, sys.path)
task, fix, module = (sys.argv.pop(1) for _ in range(3))
from importlib import import_module
from importlib.util import find_spec
if find_spec("farstep") is None:
    sys.exit(f"farstep: {task} needs the Python package, which {sys.executable} has not; {fix}")
sys.exit(import_module(module).main(sys.argv[1:]))
)";
constexpr const char* kProbe = R"(
import sys
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
sys.exit(find_spec("farstep") is None)
)";

// The interpreter beside this command, or beside a link on the way to it, or else on the PATH.
std::string FindPython() {
  // A repaired wheel starts this program from a script, whose path only argv[0] tells. A shell
  // leaves the folder out of argv[0], and then the kernel tells it, with links unresolved.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the vector holds addresses as integers.
  const auto* executed = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  fs::path command = program_invocation_name;
  if (!command.has_parent_path() && executed != nullptr) command = executed;
  std::error_code error;
  command = fs::absolute(command, error);
  for (int links = 0; links < kMaxLinks && !error; ++links) {
    const fs::path python = command.parent_path() / "python3";
    if (access(python.c_str(), X_OK) == 0) return python;
    command = command.parent_path() / fs::read_symlink(command, error);
  }
  return "python3";
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  return argv;
}

}  // namespace

absl::Status ExecPython(const char* task, const char* module,
                        const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {FindPython(), "-c", kProgram, task, kFix, module};
  words.insert(words.end(), arguments.begin(), arguments.end());
  execvp(words[0].c_str(), Pointers(words).data());
  const std::string cause = std::generic_category().message(errno);
  return Invalid("{} needs the Python package, but {} does not start ({}); {}", task,
                 Quoted(words[0]), cause, kFix);
}

bool HasPythonPackage() {
  std::vector<std::string> words = {FindPython(), "-c", kProbe};
  pid_t child = 0;
  int status = 0;
  return posix_spawnp(&child, words[0].c_str(), nullptr, nullptr, Pointers(words).data(),
                      environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace farstep::cli
