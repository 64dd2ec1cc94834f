#ifndef FARSTEP_CLIENT_COORDINATION_REBUILDER_H_
#define FARSTEP_CLIENT_COORDINATION_REBUILDER_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/coordination/chunk_stager.h"
#include "client/coordination/recruiter.h"

namespace farstep::client {

// What rank 0 does, a little in each step, to keep two copies of every chunk: it adds servers, has
// copies made, and lets go of servers that are being drained. Whatever fails is tried again later,
// so its errors are only those that end the step anyway. Not thread-safe.
class Rebuilder {
 public:
  // The references outlive it. `networked` is as in RankContext.
  Rebuilder(ServerGroup& servers, const Catalog& catalog, bool networked);

  // These three are for each attempt, in this order.
  // Follows the last one's commit, and starts the copies that are due.
  void Committed(const v1::Progress& progress);
  // Precedes the seal. The other ranks hear of a new server with the step's decision, and so before
  // it has any chunk.
  absl::Status ChangeMembers();
  // Follows the seal. `unforwarded` is as in v1::SealReply.
  absl::Status AddRelocations(const std::set<ChunkId>& unforwarded, v1::Record& draft);
  // For an attempt that is discarded instead.
  void Cancel() { stager_.reset(); }

  // These two are as of the last seal. The second says that its commit must publish the weights.
  const ServerSet& leaving() const { return leaving_; }
  bool republishing() const { return republishing_; }

  // The rest are for a caller that makes commits of its own until the work is done.
  // Adds the servers that can be had now, or else these.
  absl::Status Recruit(const std::vector<Recruiter::Candidate>& servers = {});
  // From now on only the servers with these incarnations stay. None: all do again.
  void MoveTo(std::set<uint64_t> incarnations);
  // Returns when the attempt's copies have been made. False if there is nothing left to do.
  absl::StatusOr<bool> AwaitCopies();
  // Whether the job is on exactly the servers of MoveTo.
  bool HasArrived() const;
  // What the last attempt could not do.
  const absl::Status& obstacle() const { return obstacle_; }
  int64_t copied_parameters() const { return copied_parameters_; }

 private:
  // What a plan depends on, apart from the chunks.
  struct Situation {
    bool operator==(const Situation&) const = default;

    uint64_t view = 0;
    std::vector<v1::Draining> draining;
  };

  Situation Now() const;
  bool HoldsChunks(int server) const;
  absl::Status Add(const Recruiter::Candidate& candidate);
  absl::Status RetireServers(const Situation& now);
  void Review(const ChunkStager::Result& result);
  void SetObstacle(absl::Status obstacle);

  ServerGroup& servers_;
  const Catalog& catalog_;
  const Clock::duration failover_;
  Recruiter recruiter_;

  std::optional<v1::Progress> progress_;  // Of the last commit, once this epoch has made one.
  Pairs pairs_;                           // Of its chunks.
  bool relocating_ = true;                // The next commit changes those.
  std::set<uint64_t> destination_;
  ServerSet leaving_;
  std::vector<int> republished_for_;  // Those that were about to leave.
  bool republishing_ = false;
  std::set<int> newcomers_;
  std::optional<Situation> planned_in_;  // Of the last plan.
  bool nothing_to_copy_ = false;         // By that plan.
  Clock::time_point next_plan_;          // Unless the situation changes.
  int failures_in_a_row_ = 0;
  double effort_ = 1;
  bool degraded_ = false;
  absl::Status obstacle_;
  int64_t copied_parameters_ = 0;

  TaskQueue thread_{1};
  std::optional<ChunkStager> stager_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_REBUILDER_H_
