// The checks of `farstep doctor`. Each adds at least one finding, and changes nothing.

#ifndef FARSTEP_CLI_DOCTOR_CHECKS_H_
#define FARSTEP_CLI_DOCTOR_CHECKS_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "common/net/secrets.h"

namespace farstep::cli {

struct Finding {
  // A warning costs speed, or matters for only some uses. A failure stops a run.
  enum class Level : uint8_t { kOk, kWarning, kFailure };

  Level level;
  std::string text;
  std::string fix;  // Unless it is OK.
};

class Findings {
 public:
  void Ok(std::string text) { list_.push_back({Finding::Level::kOk, std::move(text)}); }
  void Warn(std::string text, std::string fix) {
    list_.push_back({Finding::Level::kWarning, std::move(text), std::move(fix)});
  }
  void Fail(std::string text, std::string fix) {
    list_.push_back({Finding::Level::kFailure, std::move(text), std::move(fix)});
  }

  const std::vector<Finding>& list() const { return list_; }

 private:
  std::vector<Finding> list_;
};

// `root` is where /proc, /sys and /dev are found.
Findings CheckCpu(const std::filesystem::path& root);
Findings CheckMemory(const std::filesystem::path& root);
Findings CheckLimits(const std::filesystem::path& root);
Findings CheckHugePages(const std::filesystem::path& root);
Findings CheckRdma(const std::filesystem::path& root, bool serves_ucx);
Findings CheckGpus(const std::filesystem::path& root);

// The terms of the certificates, and who may read the token and the key. May add nothing.
void CheckSecrets(const Credentials& files, const Secrets& secrets, Findings& findings);
Findings CheckSettings(const ServeSettings& settings);
Findings CheckCredentials(const Credentials& credentials);
// Those of the command, and of the packages of the `python3` on the PATH.
Findings CheckVersions();
// Contacts nobody if no server is listed.
Findings CheckServers(const ClientFlags& flags);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_DOCTOR_CHECKS_H_
