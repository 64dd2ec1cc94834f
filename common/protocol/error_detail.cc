#include "common/protocol/error_detail.h"

#include "absl/strings/cord.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep {
namespace {

constexpr const char* kDetailType = "type.googleapis.com/farstep.v1.ErrorDetail";
// A client takes 8 KiB of trailers, which hold the message, and the details in base64.
constexpr size_t kMaxGrpcDetailsBytes = 3 << 10;

}  // namespace

absl::Status WithDetail(absl::Status status, const v1::ErrorDetail& detail) {
  if (detail.reason() != v1::REASON_UNSPECIFIED) {
    status.SetPayload(kDetailType, absl::Cord(detail.SerializeAsString()));
  }
  return status;
}

absl::Status WithReason(absl::Status status, v1::Reason reason) {
  v1::ErrorDetail detail;
  detail.set_reason(reason);
  return WithDetail(std::move(status), detail);
}

v1::ErrorDetail DetailOf(const absl::Status& status) {
  v1::ErrorDetail detail;
  const auto payload = status.GetPayload(kDetailType);
  if (payload && !detail.ParseFromString(std::string(*payload))) detail.Clear();
  return detail;
}

absl::Status Busy(std::string_view why) {
  return WithReason(Error(absl::StatusCode::kUnavailable, "{}: {}", kBusy, why), v1::REASON_BUSY);
}

std::string ToGrpcDetails(const absl::Status& status) {
  const auto payload = status.GetPayload(kDetailType);
  if (!payload) return "";
  v1::RpcStatus wrapped;
  wrapped.set_code(status.raw_code());
  wrapped.set_message(MessageOf(status));
  v1::RpcStatus::Any& any = *wrapped.add_details();
  any.set_type_url(kDetailType);
  any.set_value(std::string(*payload));
  return wrapped.ByteSizeLong() > kMaxGrpcDetailsBytes ? "" : wrapped.SerializeAsString();
}

v1::ErrorDetail FromGrpcDetails(const std::string& bytes) {
  v1::RpcStatus wrapped;
  if (!wrapped.ParseFromString(bytes)) return {};
  for (const v1::RpcStatus::Any& any : wrapped.details()) {
    v1::ErrorDetail detail;
    if (any.type_url() == kDetailType && detail.ParseFromString(any.value())) return detail;
  }
  return {};
}

}  // namespace farstep
