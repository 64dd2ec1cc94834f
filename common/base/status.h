// Making and passing on errors. proto/farstep/v1/optimizer.proto says what each code means.

#ifndef FARSTEP_COMMON_BASE_STATUS_H_
#define FARSTEP_COMMON_BASE_STATUS_H_

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"

#define FARSTEP_RETURN_IF_ERROR(expression)                   \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define FARSTEP_JOIN_NOW(a, b) a##b
#define FARSTEP_JOIN(a, b) FARSTEP_JOIN_NOW(a, b)
#define FARSTEP_ASSIGN_OR_RETURN(target, expression)                                        \
  auto FARSTEP_JOIN(result, __LINE__) = (expression);                                       \
  if (!FARSTEP_JOIN(result, __LINE__).ok()) return FARSTEP_JOIN(result, __LINE__).status(); \
  target = *std::move(FARSTEP_JOIN(result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace farstep {

template <typename... Args>
absl::Status Error(absl::StatusCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
absl::Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

template <typename... Args>
absl::Status OutOfOrder(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kFailedPrecondition, format, std::forward<Args>(args)...);
}

// A checkpoint's file cannot be read or written, or is damaged.
template <typename... Args>
absl::Status BadFile(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kUnknown, format, std::forward<Args>(args)...);
}

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

// The same error, with its code and its detail, in other words.
inline absl::Status Reworded(const absl::Status& status, const std::string& message) {
  absl::Status reworded(status.code(), message);
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& value) { reworded.SetPayload(type, value); });
  return reworded;
}

// Says where an error happened.
inline absl::Status At(std::string_view place, const absl::Status& status) {
  return status.ok() ? status : Reworded(status, fmt::format("{}: {}", place, MessageOf(status)));
}

// Somebody else's text, made safe for a log line or a terminal.
inline std::string Printable(const std::string& text) { return absl::Utf8SafeCHexEscape(text); }
inline std::string Quoted(const std::string& text) { return "'" + Printable(text) + "'"; }

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_STATUS_H_
