// `farstep job export`: a save to a temporary folder, and the export of that.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>

#include "cli/base_model.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

namespace fs = std::filesystem;

// What can be known before a save that may take minutes.
absl::Status CheckFolders(const ExportFlags& flags) {
  if (!flags.base.empty()) FARSTEP_RETURN_IF_ERROR(BaseModel::Open(flags.base).status());
  std::error_code error;
  for (fs::directory_iterator it(flags.out, error), end; !error && it != end; it.increment(error)) {
    // An export clears away what an interrupted one has left.
    if (it->path().extension() != ".unfinished") {
      return Invalid("{} is not empty", Quoted(flags.out));
    }
  }
  return absl::OkStatus();
}

// Passes the signals on, which are blocked, and returns the child's exit code as a shell would.
int AwaitChild(pid_t child, const sigset_t& signals) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    // The terminal has sent its own to the child too.
    if (signal > 0 && signal != SIGCHLD && info.si_code != SI_KERNEL) kill(child, signal);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

absl::Status ExportJob(const ClientFlags& client, const std::string& name, double wait,
                       const ExportFlags& flags) {
  FARSTEP_RETURN_IF_ERROR(CheckExportFlags(flags));
  FARSTEP_RETURN_IF_ERROR(CheckFolders(flags));
  std::error_code error;
  const fs::path out = (fs::absolute(flags.out, error) / "").lexically_normal().parent_path();
  const fs::path temporary = out.parent_path() / fmt::format(".farstep-export-{:x}", RandomId());

  // The export may become Python, or be killed, so another process has to remove the folder.
  sigset_t signals;
  sigset_t before;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM}) sigaddset(&signals, signal);
  std::signal(SIGCHLD, SIG_DFL);
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  const pid_t child = fork();
  if (child > 0) {
    const int code = AwaitChild(child, signals);
    fs::remove_all(temporary, error);
    if (error) {
      fmt::print(stderr, "farstep: cannot remove {}: {}\n", Quoted(temporary), error.message());
    }
    _exit(code);
  }
  const std::string cause = std::generic_category().message(errno);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot start a process: {}", cause);
  }
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  FARSTEP_RETURN_IF_ERROR(SaveJob(client, name, {.folder = temporary, .wait = wait}).status());
  if (InterruptCatcher::Caught()) return absl::CancelledError("interrupted");
  return ExportCheckpoint(temporary, flags);
}

}  // namespace farstep::cli
