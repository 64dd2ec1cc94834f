#ifndef FARSTEP_CLI_JOB_MOVE_H_
#define FARSTEP_CLI_JOB_MOVE_H_

#include <functional>
#include <string>
#include <vector>

#include "cli/job_shares.h"

namespace farstep::cli {

struct Destination {
  std::vector<std::string> servers;
  double wait = 0;  // The seconds for which the move may show no sign of life.
  std::function<bool()> cancelled;
};

// Asks the job's trainers to move it, or takes it over if it has none. `flags` lists its servers.
absl::Status MoveTo(const ClientFlags& flags, SurveyedJob job, const Destination& to);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_JOB_MOVE_H_
