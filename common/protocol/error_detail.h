// The part of an error that programs may branch on. It is a payload of the status, so it survives
// copies, At and Reworded. optimizer.proto lists the reasons.

#ifndef FARSTEP_COMMON_PROTOCOL_ERROR_DETAIL_H_
#define FARSTEP_COMMON_PROTOCOL_ERROR_DETAIL_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// These replace any earlier detail. A detail without a reason, or an OK status, changes nothing.
absl::Status WithDetail(absl::Status status, const v1::ErrorDetail& detail);
absl::Status WithReason(absl::Status status, v1::Reason reason);

// Empty if the status has none.
v1::ErrorDetail DetailOf(const absl::Status& status);
inline v1::Reason ReasonOf(const absl::Status& status) { return DetailOf(status).reason(); }

// A refusal for want of room, which the caller should try again.
absl::Status Busy(std::string_view why);

// For gRPC's error details. Empty if the status has no detail, or is too long to carry one.
std::string ToGrpcDetails(const absl::Status& status);
v1::ErrorDetail FromGrpcDetails(const std::string& bytes);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_ERROR_DETAIL_H_
