#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>

namespace farstep {
namespace {

// Never destroyed, since threads may log while the process exits.
spdlog::logger& Logger() {
  static auto* const kLogger =
      new spdlog::logger("farstep", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *kLogger;
}

std::atomic<Severity> least_severity = Severity::kInfo;

}  // namespace

void Log(Severity severity, const std::string& line) {
  if (severity < least_severity) return;
  Logger().log(severity == Severity::kWarning ? spdlog::level::warn : spdlog::level::info, line);
}

void SetLeastSeverity(Severity severity) { least_severity = severity; }

}  // namespace farstep
