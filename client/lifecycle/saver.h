#ifndef FARSTEP_CLIENT_LIFECYCLE_SAVER_H_
#define FARSTEP_CLIENT_LIFECYCLE_SAVER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "checkpoint/owner.h"
#include "client/coordination/rank_context.h"

namespace farstep::client {

// One rank's saves. The leader's run in the background, one at a time, and the others only follow.
// Not thread-safe.
class Saver {
 public:
  explicit Saver(RankContext& context) : context_(context) {}
  ~Saver() { Cancel(); }

  // A named job becomes the owner of its series. Nothing says that an unnamed one continues the run
  // whose checkpoints are in its series, so they are never pruned, unless it loads one of them.
  absl::Status Opened();
  void Loaded(const std::string& path);
  // Follows Finish().
  void Closed() { owner_.reset(); }

  // As Job::Save. The leader's pushes have been flushed.
  Transfer Save(const std::string& folder, const std::string& state);
  // Notes the order of the step's updates, and begins the series' next save if that is due.
  void Stepped(const v1::Outcome& outcome);

  // Waits until no save uses the server group. Only an interrupt is an error; it cancels the save.
  absl::Status Finish();
  void Cancel();
  // Once: the failure of a finished Save that nobody has waited for.
  absl::Status TakeUnheard();
  // Once for each three periodic saves in a row that have failed: the last one's cause.
  absl::Status TakeRepeatedFailure();

 private:
  struct Work;

  absl::Status Begin(Work& work);
  absl::Status ClaimSeries();
  std::shared_ptr<Batch> Lead(std::shared_ptr<Work> work);

  RankContext& context_;
  std::vector<uint32_t> update_order_;
  // How often each folder has been saved to at one version, which keeps the topics apart.
  uint64_t version_ = 0;
  std::map<std::string, int> repeats_;
  std::deque<std::shared_ptr<Batch>> saves_;
  std::deque<std::shared_ptr<Batch>> unheard_;
  std::deque<std::shared_ptr<Batch>> periodic_;  // Those that have not been counted yet.
  int failures_in_a_row_ = 0;
  std::vector<std::string> spared_;
  std::optional<checkpoint::SeriesOwner> owner_;
  uint64_t claimed_for_ = 0;  // The id of the job, which a move changes.
  std::optional<TaskQueue> lane_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_SAVER_H_
