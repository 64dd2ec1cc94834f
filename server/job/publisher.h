#ifndef FARSTEP_SERVER_JOB_PUBLISHER_H_
#define FARSTEP_SERVER_JOB_PUBLISHER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "common/base/mutex.h"
#include "common/base/task_queue.h"
#include "common/protocol/endpoint.h"
#include "server/job/reader_table.h"
#include "server/store/store.h"

namespace farstep::server {

// The versions of a job's weights that readers get. A version is a copy, made by pulls like a
// trainer's, so readers touch nothing that a step needs. They do not even take the job's mutex.
// Thread-safe.
class Publisher {
 public:
  // What it needs of the job that owns it. Both are called with no lock held.
  struct Owner {
    // Pulls the job's present version, whatever its epoch.
    std::function<absl::Status(const v1::PullRequest&, const Call&)> pull;
    // copying() has become false.
    std::function<void()> copied;
  };

  // Its threads start with the first version. It must have been ended before it is destroyed.
  // `joined` says that the job had begun without this server.
  Publisher(int threads, bool joined, Owner owner)
      : owner_(std::move(owner)), joined_(joined), copiers_(threads) {}

  // The calls of the same names. optimizer.proto has their contracts.
  absl::Status Follow(const v1::FollowRequest& request, v1::FollowReply& reply, const Call& call);
  absl::Status Lease(const v1::LeaseRequest& request, v1::LeaseReply& reply, const Call& call);
  absl::Status Pull(const v1::PullRequest& request, v1::PullReply& reply, const Call& call);

  // Starts to copy the tensors, unless the publication is a repeat. It must not be copying, and
  // until it is done their masters must not change. The job's mutex is held.
  void Begin(const v1::Publication& publication, int64_t step, const Tensors& tensors);
  bool copying() const { return copying_; }
  bool IsRepeat(const v1::Publication& publication) const;
  // Whether a version has this tensor.
  bool Uses(const StoredTensor& tensor) const;

  // The job's weights are no longer those of the newest version.
  void Outdate() { current_ = false; }
  // The versions are of a history that has been given up. Only those who have them may read on.
  void Withdraw();
  // Readers give way to that for a moment.
  void NoteTrainersPull() { trainers_pulled_ = Clock::now(); }

  // The number of the job's view, for the readers.
  void NoteView(uint64_t number) { view_ = number; }

  void Summarize(v1::JobSummary& summary) const;
  // Fails every call with `reason`. Returns what still has memory, to be dropped with no lock held.
  std::vector<std::shared_ptr<const Tensors>> End(absl::Status reason);

 private:
  enum class Stage : uint8_t { kEmpty, kCopying, kWhole };
  struct Version {
    v1::Publication publication;
    Stage stage = Stage::kEmpty;
    bool withdrawn = false;
    std::shared_ptr<const Tensors> tensors;
  };
  struct Copying;

  bool JoinedSince() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return joined_ && last_.id() == 0;
  }
  int ChooseReplaced() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Oldest first.
  std::vector<v1::Publication> Offered() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<const Version*> Find(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status LostLease() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void RunCopier(Copying& copying);
  absl::Status CopyFrame(const Copying& copying, const v1::PullRequest& request);
  void GiveWayToTrainers() const;

  const Owner owner_;
  const bool joined_;
  std::atomic<uint64_t> view_ = 0;
  std::atomic<bool> copying_ = false;
  std::atomic<bool> current_ = false;
  std::atomic<Clock::time_point> trainers_pulled_ = Clock::time_point();
  std::atomic<int64_t> bytes_read_ = 0;

  mutable Mutex mutex_;
  CondVar changed_;
  std::array<Version, PublishedChunk::kCopies> versions_ ABSL_GUARDED_BY(mutex_);
  v1::Publication last_ ABSL_GUARDED_BY(mutex_);
  ReaderTable readers_ ABSL_GUARDED_BY(mutex_);
  int64_t leases_lost_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);

  TaskQueue copiers_;  // Last, since its threads use the rest.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_PUBLISHER_H_
