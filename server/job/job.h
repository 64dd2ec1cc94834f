#ifndef FARSTEP_SERVER_JOB_JOB_H_
#define FARSTEP_SERVER_JOB_JOB_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"
#include "server/job/data_dir.h"
#include "server/job/forwarder.h"
#include "server/job/job_core.h"
#include "server/job/job_stats.h"
#include "server/job/membership.h"
#include "server/job/publisher.h"
#include "server/job/snapshot_manager.h"
#include "server/job/staged_chunks.h"
#include "server/job/unforwarded_frames.h"
#include "server/job/update_scheduler.h"
#include "server/store/frame.h"
#include "server/store/store.h"

namespace farstep::server {

// One job on one server: it joins the step machine to the store, and makes calls wait their turn.
// Bulk work runs outside the core's mutex, on chunks that were marked under it. Its ranks, its
// updates, its snapshot, its published versions and its other servers each have a class of their
// own. Thread-safe.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // Is told, with no lock held, that the job's state is lost, and what its callers should hear.
  using Lost = std::function<void(const absl::Status& reason)>;

  // The request has been checked. The references outlive the job.
  Job(v1::CreateRequest request, std::weak_ptr<Job> predecessor, Storage storage, Workers& workers,
      const DataDir& data_dir, const absl::StatusOr<Connector>& connect, Lost lost);
  // Completes one whose request had this.
  absl::Status Join(const v1::Join& join);

  // The calls of the same names. optimizer.proto has their contracts.
  absl::Status Attach(const v1::AttachRequest& request, v1::AttachReply& reply, const Call& call);
  absl::Status Leave(const v1::LeaveRequest& request, v1::LeaveReply& reply, const Call& call);
  absl::Status Register(const v1::RegisterRequest& request, v1::RegisterReply& reply,
                        const Call& call);
  absl::Status Push(const v1::PushRequest& request, v1::PushReply& reply, const Call& call);
  absl::Status Seal(const v1::SealRequest& request, v1::SealReply& reply, const Call& call);
  absl::Status Commit(const v1::CommitRequest& request, v1::CommitReply& reply, const Call& call);
  absl::Status Discard(const v1::DiscardRequest& request, v1::DiscardReply& reply,
                       const Call& call);
  absl::Status Pull(const v1::PullRequest& request, v1::PullReply& reply, const Call& call);
  absl::Status Publish(const v1::PublishRequest& request, v1::PublishReply& reply,
                       const Call& call);
  absl::Status Post(const v1::PostRequest& request, v1::PostReply& reply, const Call& call);
  absl::Status Dump(const v1::DumpRequest& request, v1::DumpReply& reply, const Call& call);
  absl::Status Load(const v1::LoadRequest& request, v1::LoadReply& reply, const Call& call);
  absl::Status Fetch(const v1::FetchRequest& request, v1::FetchReply& reply, const Call& call);
  absl::Status Ping(const v1::PingRequest& request, v1::PingReply& reply, const Call& call);
  absl::Status CatchUp(const v1::CatchUpRequest& request, v1::CatchUpReply& reply,
                       const Call& call);
  absl::Status PullSums(const v1::PullSumsRequest& request, v1::PullSumsReply& reply,
                        const Call& call);

  // As in Endpoint.
  void OfferWeights(const v1::Stamp& stamp, const std::shared_ptr<WeightTargets>& targets);

  Membership& membership() { return membership_; }
  SnapshotManager& snapshots() { return snapshots_; }
  Publisher& publisher() { return publisher_; }
  // What the job was created with.
  const v1::CreateRequest& create_request() const { return create_request_; }
  v1::View view() const { return forwarder_.view(); }
  v1::JobSummary Summary() const;
  JobStats stats() const;

  // Whether the job is one that ends with its trainers, and nobody has held it for `grace`.
  bool Abandoned(Clock::duration grace) const;

  bool arriving() const { return arriving_; }
  // Lets the updates finish, then refuses every call with `reason`. Unless the stamp has no epoch,
  // it must be the current one.
  absl::Status DrainAndClose(const v1::Stamp& stamp, const absl::Status& reason, const Call& call);
  // Makes the chunks that a retired predecessor has lent this job's own.
  void Arrive();

  // Unless the stamp's epoch is fenced, lets nobody take the job over from now on.
  absl::Status ForbidTakeover(const v1::Stamp& stamp);
  // Fails every call that waits, now or later, with `reason`, and gives up the job's memory.
  void End(absl::Status reason);

 private:
  absl::Status AdmitSums(const Frame& frame, const Call& call) ABSL_LOCKS_EXCLUDED(core_.mutex);
  absl::Status Store(const v1::PushRequest& request, const Call& call)
      ABSL_LOCKS_EXCLUDED(core_.mutex);
  absl::Status SealGradients(const v1::SealRequest& request, v1::SealReply& reply, const Call& call)
      ABSL_LOCKS_EXCLUDED(core_.mutex);
  void CountCommit(const v1::Progress& before) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  // Ends the job for a page's failure, and returns the reason.
  absl::Status Lose(const absl::Status& cause) ABSL_LOCKS_EXCLUDED(core_.mutex);

  absl::Status CheckPull(const v1::PullRequest& request, const Frame& frame)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  // A trainer's pull, or else the publisher's, which needs no epoch. DATA_LOSS is a page's failure.
  absl::Status Read(const v1::PullRequest& request, v1::PullReply& reply, const Call& call,
                    bool trainers) ABSL_LOCKS_EXCLUDED(core_.mutex);
  absl::Status AdmitCopies(const v1::PublishRequest& request) ABSL_LOCKS_EXCLUDED(core_.mutex);
  void PublishCommit(const v1::Progress& before) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  absl::StatusOr<v1::Shard> WriteShard(const v1::DumpRequest& request)
      ABSL_LOCKS_EXCLUDED(core_.mutex);

  void TakeView(const v1::View& view) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  void SummarizeReplicas(v1::JobSummary& summary) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  absl::Status AddChecksum(const v1::Piece& piece, v1::SealReply& reply, const Call& call)
      ABSL_LOCKS_EXCLUDED(core_.mutex);
  // These two work on staged chunks, which the caller has to itself.
  absl::Status CatchUpWith(StagedChunks::Batch& batch, const v1::CatchUpRequest& request,
                           const Call& call) ABSL_LOCKS_EXCLUDED(core_.mutex);
  absl::Status CopySums(const Frame& frame, const v1::PullSumsReply& reply,
                        const ByteSpans& payload, uint64_t attempt);
  absl::Status CheckRelocations(const v1::Record& record) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  // Returns the tensors that it has replaced.
  Tensors Relocate(const v1::Record& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);

  // The predecessor's tensors, while this job is arriving.
  Tensors Borrow() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(admission_);

  v1::CreateRequest create_request_;  // Constant, once it has been rid of any Join.
  const std::weak_ptr<Job> predecessor_;
  const Storage storage_;
  Workers& workers_;
  const DataDir& data_dir_;
  const Lost lost_;
  std::atomic<bool> arriving_;
  Membership membership_;
  JobCore core_;
  UpdateScheduler updates_;
  SnapshotManager snapshots_;

  // Held while memory is admitted or compacted, which is too slow for the core's mutex.
  Mutex admission_ ABSL_ACQUIRED_BEFORE(core_.mutex);
  std::map<uint32_t, std::string> transport_names_ ABSL_GUARDED_BY(core_.mutex);  // By rank.
  UnforwardedFrames unforwarded_ ABSL_GUARDED_BY(core_.mutex);
  StagedChunks staged_ ABSL_GUARDED_BY(core_.mutex);
  std::string obstacle_ ABSL_GUARDED_BY(core_.mutex);

  Peers peers_;
  Forwarder forwarder_;
  Publisher publisher_;  // Last, since its threads use the rest.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_JOB_H_
