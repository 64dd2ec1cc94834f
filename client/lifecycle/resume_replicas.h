#ifndef FARSTEP_CLIENT_LIFECYCLE_RESUME_REPLICAS_H_
#define FARSTEP_CLIENT_LIFECYCLE_RESUME_REPLICAS_H_

#include <optional>
#include <string>

#include "client/lifecycle/open_job.h"

namespace farstep::client {

// Takes a job with replicas over from those of its servers that answer, and gives up on the rest.
// Nothing if there is none, or if it has removed one that had taken no step, or that was lost and
// has a checkpoint.
absl::StatusOr<std::optional<Opened>> ResumeReplicas(const JobOptions& options, bool networked,
                                                     const std::string& newest_checkpoint);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_RESUME_REPLICAS_H_
