// What the leader does to load a checkpoint. Each returns the report for the other ranks.

#ifndef FARSTEP_CLIENT_LIFECYCLE_LOADER_H_
#define FARSTEP_CLIENT_LIFECYCLE_LOADER_H_

#include <string>
#include <vector>

#include "client/coordination/rank_context.h"

namespace farstep::client {

absl::StatusOr<v1::Report> ListSaved(const std::string& folder);

// As Job::Load.
absl::StatusOr<v1::Report> Load(RankContext& context, const std::string& folder,
                                const std::vector<std::string>& optional);

// Fills a job that has just been created from the newest checkpoint of its series that is whole.
absl::StatusOr<v1::Report> RestoreFromSeries(RankContext& context);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_LOADER_H_
