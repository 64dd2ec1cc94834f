#ifndef FARSTEP_CLIENT_LIFECYCLE_JOB_SURVEY_H_
#define FARSTEP_CLIENT_LIFECYCLE_JOB_SURVEY_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

// What some servers' answers show of a job with replicas.
struct ReplicaCensus {
  // Whether the members that were found have every chunk.
  bool Whole() const { return HaveEveryChunk(present, pairs); }
  // Whether the missing ones cannot have gone on by themselves, since they lack some chunk.
  bool Newest() const { return !HaveEveryChunk(missing, pairs); }
  // Without an epoch, and with the missing members given up on.
  v1::JoinInfo Home() const;

  uint64_t job = 0;
  int64_t step = 0;
  v1::View view;  // The newest, with the addresses at which its members have answered.
  Pairs pairs;
  // The members that it has not given up on.
  ServerSet present;
  ServerSet missing;
};

// All that a server knows of where jobs have gone, with replicas or without.
std::vector<v1::Move> DeparturesFrom(const v1::DescribeReply& server);

// Asks servers about the jobs of one name, and changes nothing there. Not thread-safe.
class JobSurvey {
 public:
  struct Answer {
    std::string address;
    v1::DescribeReply description;
  };

  // `options` has the name, and outlives it.
  explicit JobSurvey(const JobOptions& options) : options_(options) {}

  // Passes over those that it has asked before, and those that do not answer within `patience`.
  absl::Status Ask(std::vector<std::string> addresses, Clock::duration patience);

  // Where those that have answered say that a job with replicas has gone on without them.
  std::vector<std::string> GoneOnTo() const;
  const std::vector<Answer>& answers() const { return answers_; }
  const std::set<std::string>& asked() const { return asked_; }
  // Why each of the others has not answered.
  const std::map<std::string, absl::Status>& silent() const { return silent_; }

  // The ids of the jobs that have replicas.
  std::set<uint64_t> Replicated() const;
  // `recorded` is a view from elsewhere, which counts if it is newer than the servers'.
  ReplicaCensus CensusOf(uint64_t job, const v1::View& recorded = {}) const;

 private:
  const JobOptions& options_;
  std::set<std::string> asked_;
  std::vector<Answer> answers_;
  std::map<std::string, absl::Status> silent_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_JOB_SURVEY_H_
