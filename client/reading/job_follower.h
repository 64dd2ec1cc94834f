#ifndef FARSTEP_CLIENT_READING_JOB_FOLLOWER_H_
#define FARSTEP_CLIENT_READING_JOB_FOLLOWER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/transfer/transfer_engine.h"

namespace farstep::client {

// A reader's calls to the servers that have its job at present. Not thread-safe.
class JobFollower {
 public:
  // `options` has a way to connect. With `networked`, its servers are real addresses.
  JobFollower(JobOptions options, bool networked);
  // Tells the servers that answer at once.
  ~JobFollower();

  // Runs `work`, which makes the calls below. If the job is not where it was, or a server is
  // silent, it finds the job anew and runs `work` again, until `deadline`.
  absl::Status WithJob(Clock::time_point deadline, const std::function<absl::Status()>& work);

  // The newest version that all servers have. Nothing if there is none.
  absl::StatusOr<std::optional<v1::Publication>> Newest();
  // Returns once that may have changed, or after `wait`.
  absl::Status AwaitChange(Clock::duration wait);
  // Returns all of the version's tensors, by id.
  absl::StatusOr<v1::TensorList> Lease(uint64_t publication);
  // For a leased version. With `deltas`, it notes what the buffers then hold.
  absl::Status Pull(uint64_t publication, v1::Field field, std::span<const Buffer> buffers,
                    bool deltas);

  // Needs no WithJob.
  void Release(uint64_t publication);

  // Grows whenever the job is found anew, or its tensors are, which leases do not outlast.
  uint64_t generation() const { return generation_; }
  int64_t pulled() const { return transfers_ ? transfers_->traffic().pulled : traffic_.pulled; }
  Gpus& gpus() { return gpus_; }
  const JobOptions& options() const { return options_; }

 private:
  absl::Status Find();
  void Forget();
  // The replies of the servers that have a part in the versions. It adds any that have joined.
  absl::StatusOr<std::vector<v1::FollowReply>> FollowAll(const v1::FollowRequest& request);
  absl::Status Adopt(const v1::TensorList& tensors);

  const JobOptions options_;
  const bool networked_;
  v1::ReaderName name_;
  std::vector<std::string> last_home_;
  uint64_t generation_ = 0;
  int64_t newest_step_ = 0;  // As Newest last gave it.
  uint64_t first_servers_newest_ = 0;
  Traffic traffic_;
  const v1::Progress no_progress_;

  Gpus gpus_{options_};
  Catalog catalog_;
  std::unique_ptr<ServerGroup> servers_;  // Null, like the next, while the job's place is unknown.
  std::unique_ptr<TransferEngine> transfers_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_READING_JOB_FOLLOWER_H_
