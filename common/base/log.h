// Farstep's log. It goes to standard error, apart from any logger of the program around it.

#ifndef FARSTEP_COMMON_BASE_LOG_H_
#define FARSTEP_COMMON_BASE_LOG_H_

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <utility>

namespace farstep {

// A notice is information that a trainer shows even while it silences its embedded server. No
// line has the last.
enum class Severity : uint8_t { kInfo, kNotice, kWarning, kSilent };

void Log(Severity severity, const std::string& line);
void SetLeastSeverity(Severity severity);
// From now on each line is an object with "time" (UTC), "level" and "message".
void LogAsJson();

template <typename... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  Log(Severity::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogWarning(fmt::format_string<Args...> format, Args&&... args) {
  Log(Severity::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_LOG_H_
