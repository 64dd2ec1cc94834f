#include "common/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>

namespace farstep {
namespace {

// Never destroyed, since threads may log while the process exits.
spdlog::logger& Logger() {
  static auto* const kLogger =
      new spdlog::logger("farstep", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *kLogger;
}

std::atomic<Severity> least_severity = Severity::kInfo;
std::atomic<bool> as_json = false;

}  // namespace

void Log(Severity severity, const std::string& line) {
  if (severity < least_severity) return;
  using nlohmann::json;
  Logger().log(severity == Severity::kWarning ? spdlog::level::warn : spdlog::level::info,
               as_json ? json(line).dump(-1, ' ', false, json::error_handler_t::replace) : line);
}

void SetLeastSeverity(Severity severity) { least_severity = severity; }

void LogAsJson() {
  Logger().set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})",
                       spdlog::pattern_time_type::utc);
  as_json = true;
}

}  // namespace farstep
