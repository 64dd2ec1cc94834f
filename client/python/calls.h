// How the binding calls into C++: without the GIL, open to Ctrl-C, and with statuses as exceptions.

#ifndef FARSTEP_CLIENT_PYTHON_CALLS_H_
#define FARSTEP_CLIENT_PYTHON_CALLS_H_

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "client/python/interrupts.h"
#include "common/protocol/error_detail.h"

namespace farstep::python {

inline const char* ExceptionName(const absl::Status& status) {
  if (ReasonOf(status) == v1::REASON_LEASE_LOST) return "LeaseLostError";
  if (ReasonOf(status) == v1::REASON_UNPUBLISHED) return "UnavailableError";
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kAlreadyExists:
      return "UsageError";
    case absl::StatusCode::kResourceExhausted:
      return "OutOfMemoryError";
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kDeadlineExceeded:
      return "UnavailableError";
    case absl::StatusCode::kOutOfRange:
      return "NonFiniteError";
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kDataLoss:
      return "JobLostError";
    case absl::StatusCode::kAborted:
      return "AbortedError";
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return "AccessError";
    case absl::StatusCode::kUnknown:
      return "CheckpointError";
    default:
      return "Error";
  }
}

inline void ThrowIfFailed(const absl::Status& status) {
  if (status.ok()) return;
  const nanobind::object type =
      nanobind::module_::import_("farstep._errors").attr(ExceptionName(status));
  const nanobind::bytes message(status.message().data(), status.message().size());
  const nanobind::object error = type(message.attr("decode")("utf-8", "replace"));
  const v1::ErrorDetail detail = DetailOf(status);
  // A newer server's reason has no name here.
  if (const std::string& name = v1::Reason_Name(detail.reason());
      detail.reason() != v1::REASON_UNSPECIFIED && !name.empty()) {
    const std::string reason = absl::AsciiStrToLower(name.substr(std::strlen("REASON_")));
    error.attr("reason") = nanobind::str(reason.c_str());
    nanobind::list ranks;
    for (const uint32_t rank : detail.ranks()) ranks.append(rank);
    error.attr("ranks") = nanobind::tuple(ranks);
  }
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nanobind::python_error();
}

// Runs `call` without the GIL, and returns its value or throws its error.
template <typename Call>
auto Unlocked(Call call) {
  ListenForInterrupts();
  auto result = [&] {
    const nanobind::gil_scoped_release unlock;
    return call();
  }();
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  if constexpr (std::is_same_v<decltype(result), absl::Status>) {
    ThrowIfFailed(result);
  } else {
    ThrowIfFailed(result.status());
    return *std::move(result);
  }
}

// Owns an object with threads. A forked child has none of them, so there it is never destroyed.
template <typename T>
class ProcessOwned {
 public:
  explicit ProcessOwned(std::unique_ptr<T> object) : object_(object.release()) {}
  ProcessOwned(const ProcessOwned&) = delete;
  ProcessOwned& operator=(const ProcessOwned&) = delete;
  ~ProcessOwned() {
    if (getpid() != owner_) return;
    const nanobind::gil_scoped_release unlock;
    delete object_;
  }

  T* operator->() const { return object_; }

 private:
  T* const object_;
  const pid_t owner_ = getpid();
};

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_CALLS_H_
