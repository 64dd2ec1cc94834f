// `farstep doctor`: runs the checks and prints their findings.

#include <array>
#include <nlohmann/json.hpp>

#include "cli/doctor/checks.h"
#include "cli/table.h"
#include "common/base/status.h"

namespace farstep::cli {

absl::Status Doctor(const ClientFlags& flags, const ServeSettings& settings,
                    const std::string& root, bool json) {
  constexpr std::array kLevels = {"ok", "warning", "failure"};
  const bool serves_ucx = settings.ok() && settings->value_or(ServeFlags()).ucx;
  const std::vector<std::pair<std::string, Findings>> checks = {
      {"cpu", CheckCpu(root)},
      {"memory", CheckMemory(root)},
      {"limits", CheckLimits(root)},
      {"huge-pages", CheckHugePages(root)},
      {"rdma", CheckRdma(root, serves_ucx)},
      {"gpus", CheckGpus(root)},
      {"versions", CheckVersions()},
      {"credentials", CheckCredentials(flags.credentials)},
      {"settings", CheckSettings(settings)},
      {"servers", CheckServers(flags)}};
  nlohmann::ordered_json report;
  std::vector<Row> rows;
  int failures = 0;
  for (const auto& [check, findings] : checks) {
    for (const auto& [level, text, fix] : findings.list()) {
      const char* name = kLevels[static_cast<int>(level)];
      failures += level == Finding::Level::kFailure ? 1 : 0;
      report["findings"].push_back(
          {{"check", check}, {"level", name}, {"text", text}, {"fix", fix}});
      rows.push_back({name, check, text});
      if (!fix.empty()) rows.push_back({"", "", "fix: " + fix});
    }
  }
  if (json) {
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  } else {
    PrintTable(rows);
  }
  std::fflush(stdout);
  if (failures == 0) return absl::OkStatus();
  return OutOfOrder("{} of the findings would stop a run", failures);
}

}  // namespace farstep::cli
