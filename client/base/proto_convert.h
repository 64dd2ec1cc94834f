// Between the public types and those of the wire.

#ifndef FARSTEP_CLIENT_BASE_PROTO_CONVERT_H_
#define FARSTEP_CLIENT_BASE_PROTO_CONVERT_H_

#include <span>

#include "client/base/catalog.h"
#include "farstep/job.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

absl::Status CheckOptions(const JobOptions& options);
// Without `parse`, an address may be any text.
absl::Status CheckServers(const std::vector<std::string>& servers, bool parse);

// To the limit for a reason. It cuts between characters, since Protobuf's strings must be UTF-8.
std::string Shortened(std::string text);

v1::Tensor ToWire(const TensorSpec& spec);
TensorSpec FromWire(const v1::Tensor& tensor);

v1::Progress ToWire(const Progress& progress);
Progress FromWire(const v1::Progress& progress);

StepResult FromWire(const v1::Outcome& outcome);

v1::Field ToWire(State state);
State FromWire(v1::Field array);

v1::Refusal ToWire(const absl::Status& status);
absl::Status FromWire(const v1::Refusal& refusal);

// Checks the arguments. The frames and generations are left to the caller.
absl::StatusOr<v1::StepProposal> ToWire(std::span<const Update> updates, const StepOptions& options,
                                        const Catalog& catalog);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_BASE_PROTO_CONVERT_H_
