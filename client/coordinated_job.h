#ifndef FARSTEP_CLIENT_COORDINATED_JOB_H_
#define FARSTEP_CLIENT_COORDINATED_JOB_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "farstep/job.h"

namespace farstep::client {

// A Job that also lends its Coordinator to the Python package. That is no public interface.
class CoordinatedJob : public Job {
 public:
  // As Job::Open.
  static absl::StatusOr<std::unique_ptr<CoordinatedJob>> Open(JobOptions options);

  // Between a step's pushes and its Commit, for weights that it updates and that are pulled right
  // after it. An embedded server may then update them in place, which leaves that Pull nothing to
  // copy. They are borrowed until it is done, the step is skipped, or another transfer, Abort or
  // Close begins.
  virtual absl::Status OfferWeights(std::span<const Buffer> weights) = 0;

  // Collective, between two steps. With replicas, does at once what steps would in the background:
  // it adds the servers that can be had, makes the copies that fit, and leaves draining servers.
  virtual absl::Status Rebuild() = 0;

  // As Coordinator::ExchangeNotes. After an error the caller must Abort, in its own words.
  virtual absl::StatusOr<std::string> Exchange(
      const std::string& purpose, const std::vector<uint32_t>& among, const std::string& note,
      const std::function<absl::StatusOr<std::string>(const std::vector<std::string>&)>& rule) = 0;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATED_JOB_H_
