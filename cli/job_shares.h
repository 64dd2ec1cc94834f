// What the servers' descriptions add up to, job by job.

#ifndef FARSTEP_CLI_JOB_SHARES_H_
#define FARSTEP_CLI_JOB_SHARES_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/survey.h"
#include "client/lifecycle/job_survey.h"

namespace farstep::cli {

// What one server has of a job.
struct Share {
  v1::Stamp Stamp() const;
  // Frees it, even if it is in use.
  absl::Status Remove(Clock::duration timeout) const;

  std::shared_ptr<client::ServerClient> client;
  uint64_t incarnation = 0;
  bool draining = false;
  bool listed = true;
  v1::JobSummary job;
};

struct SurveyedJob {
  // A server that the job's view counts, and whose share has not been seen.
  struct Missing {
    std::string address;
    const char* why;  // Such as "does not answer".
  };

  bool replicated() const { return summary.has_view(); }
  std::string id() const;
  // Whether a trainer is connected to any share, outdated or not.
  bool Held() const;
  // As the job lists it, which is how its trainers and its other servers reach it.
  const std::string& AddressOf(const Share& share) const;
  // Only with replicas. Its view has the addresses at which this process reaches the servers.
  client::ReplicaCensus Census() const;
  // The newest in its checkpoint folder. Nothing if this host cannot read one there.
  std::optional<v1::View> RecordedView() const;

  v1::JobSummary summary;     // Of the share that knows most.
  std::vector<Share> shares;  // In the job's order.
  // Only with replicas: the shares that the job has gone on without.
  std::vector<Share> outdated;
  std::vector<Missing> missing;
};

// By name, and then by id. A server that has answered twice counts once.
std::vector<SurveyedJob> JobsOn(const std::vector<Surveyed>& servers);

// Adds the other servers of the wanted jobs, and those that these name in turn. With `read_logs`,
// also those in a job's checkpoint folder, where a takeover would look for it.
void SurveyMembers(std::vector<Surveyed>& servers, const Connector& connect,
                   Clock::duration timeout, const std::function<bool(const SurveyedJob&)>& wanted,
                   bool read_logs);

// Whether `name` is the job's name or its id.
bool IsCalled(const std::string& name, const std::string& own, uint64_t id);

// The first listed server's failure. Silence is none if `tolerated`.
absl::Status CheckAnswers(const std::vector<Surveyed>& servers, bool tolerated);

// What the servers have under a job's name or id.
struct Sighting {
  std::vector<Surveyed> servers;
  // At most one, and perhaps successors that have not arrived.
  std::vector<SurveyedJob> jobs;
};
// A job with replicas is also looked for on its other servers, and not all of them need to answer.
absl::StatusOr<Sighting> LookFor(const ClientFlags& flags, const std::string& name);
// The one that has arrived.
absl::StatusOr<SurveyedJob> FindJob(const ClientFlags& flags, const std::string& name);
// Says where the job has gone, if it has left word, followed by `if_moved`.
absl::Status NoSuchJob(const ClientFlags& flags, const std::string& name,
                       const std::vector<Surveyed>& servers, const std::string& if_moved = "");

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_JOB_SHARES_H_
