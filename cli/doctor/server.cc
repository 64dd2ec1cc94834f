// The check of a server's settings, and of the folders that they name.

#include <unistd.h>

#include "checkpoint/files.h"
#include "cli/doctor/checks.h"
#include "cli/serve.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "server/spill/disk.h"

namespace farstep::cli {
namespace {

using std::filesystem::path;

constexpr const char* kMend = "mend that in the file or in its FARSTEP_SERVE_ variable";

// A server would make the folder. This looks at where it would, so as to change nothing.
path NearestExisting(const std::string& folder) {
  std::error_code error;
  path nearest = std::filesystem::absolute(folder, error);
  while (!exists(nearest, error) && nearest.has_relative_path()) nearest = nearest.parent_path();
  return nearest;
}

void CheckDataDir(const std::string& data_dir, Findings& findings) {
  const auto folder = checkpoint::Folder::Open(NearestExisting(data_dir));
  if (!folder.ok()) return findings.Fail("data-dir: " + MessageOf(folder.status()), kMend);
  if (folder->Writable()) return findings.Ok("data-dir " + Quoted(data_dir) + " can be written");
  const std::string text =
      fmt::format("data-dir: user {} cannot write {}", geteuid(), Quoted(folder->path()));
  const char* fix = "let the server's user write there, and run this as that user";
  std::error_code error;
  std::filesystem::exists(data_dir, error) ? findings.Warn(text, fix) : findings.Fail(text, fix);
}

void CheckSpillDir(const ServeFlags& flags, Findings& findings) {
  // It tries a transfer by io_uring, in a file that has no name and goes when it is closed.
  const auto disk = server::Disk::Open(NearestExisting(flags.spill_dir));
  if (!disk.ok()) {
    return findings.Fail("spill-dir: " + MessageOf(disk.status()),
                         "mend that, or leave spill-dir out; run this as the server's user");
  }
  const int64_t free = (*disk)->Describe().free();
  const std::string text = fmt::format("spill-dir {} takes direct I/O by io_uring, and has {} free",
                                       Quoted(flags.spill_dir), FormatBytes(free));
  if (flags.spill <= free) return findings.Ok(text);
  findings.Warn(text, "lower spill, or make room on that disk");
}

}  // namespace

Findings CheckSettings(const ServeSettings& settings) {
  Findings findings;
  if (!settings.ok()) {
    findings.Fail(MessageOf(settings.status()), kMend);
    return findings;
  }
  const std::optional<ServeFlags>& flags = *settings;
  if (!flags) {
    findings.Ok("none for a server; give its file in --config or FARSTEP_CONFIG");
    return findings;
  }
  const absl::StatusOr<Secrets> secrets = CheckServeFlags(*flags, [&](const std::string& text) {
    findings.Warn(text, std::string(kMend) + ", unless it is meant");
  });
  if (secrets.ok()) {
    findings.Ok("a server would listen on " + flags->listen);
    CheckSecrets(flags->credentials, *secrets, findings);
    CheckSecrets({.token_file = flags->read_token_file}, {}, findings);
  } else {
    findings.Fail(MessageOf(secrets.status()), kMend);
  }
  if (!flags->data_dir.empty()) CheckDataDir(flags->data_dir, findings);
  if (!flags->spill_dir.empty()) CheckSpillDir(*flags, findings);
  return findings;
}

}  // namespace farstep::cli
