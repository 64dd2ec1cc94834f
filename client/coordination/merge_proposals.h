// Combining what the ranks propose. Errors name the ranks that disagree.

#ifndef FARSTEP_CLIENT_COORDINATION_MERGE_PROPOSALS_H_
#define FARSTEP_CLIENT_COORDINATION_MERGE_PROPOSALS_H_

#include <span>

#include "absl/status/statusor.h"
#include "client/base/catalog.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

// The proposed tensors that the catalog lacks, once each and not yet placed.
absl::StatusOr<v1::TensorList> MergeTensors(std::span<const v1::Proposal> proposals,
                                            const Catalog& catalog);

// A draft for Decide, or a finished record if the ranks restore the counters. All propose a step.
absl::StatusOr<v1::Record> MergeSteps(std::span<const v1::Proposal> proposals,
                                      const Catalog& catalog, const v1::Progress& progress);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_MERGE_PROPOSALS_H_
