// What `farstep status` and `farstep doctor` say of a job's replicas.

#ifndef FARSTEP_CLI_REDUNDANCY_H_
#define FARSTEP_CLI_REDUNDANCY_H_

#include <string>
#include <vector>

#include "cli/job_shares.h"

namespace farstep::cli {

struct Redundancy {
  // "redundant", "degraded" (some chunk has one copy), "incomplete" (some has none on the servers
  // that answer) or "diverged".
  std::string state;
  // The chunks of a missing server are not in JobSummary.unreplicated_bytes yet.
  bool bytes_known = true;
  // The addresses of those that have failed or been drained, and have not come back.
  std::vector<std::string> given_up;
  // A printable sentence for each missing server, outdated share and obstacle.
  std::vector<std::string> notes;
};

// The job has replicas.
Redundancy RedundancyOf(const SurveyedJob& job);

// Adds the unlisted servers of jobs with replicas, without which a job's state cannot be told.
void SurveyReplicas(std::vector<Surveyed>& servers, const Connector& connect, double timeout);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_REDUNDANCY_H_
