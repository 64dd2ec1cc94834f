#include "client/cluster/view_decider.h"

#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::client {

absl::StatusOr<v1::View> ViewDecider::Decide(absl::FunctionRef<void(v1::View&)> change) {
  const MutexLock deciding(deciding_);
  v1::View next = view_;
  change(next);
  next.set_number(view_.number() + 1);
  FARSTEP_RETURN_IF_ERROR(CheckView(next));
  const ServerSet before = LiveIn(view_);
  const ServerSet after = LiveIn(next);
  {
    const MutexLock lock(mutex_);
    if (!HaveEveryChunk(after, pairs_)) return OutOfOrder("some chunk would have no copy left");
    live_ = after;
  }
  const absl::Status recorded = log_ ? log_->Append(next) : absl::OkStatus();
  ServerSet unrecorded = recorded.ok() ? ServerSet() : unrecorded_;
  if (!recorded.ok()) {
    unrecorded.resize(before.size());
    for (size_t server = 0; server < before.size(); ++server) {
      if (before[server] && !after[server]) unrecorded[server] = true;
    }
    // A resume that reached only those would take the log's word that they are the newest.
    if (absl::IsAlreadyExists(recorded) || Suffice(unrecorded)) {
      const MutexLock lock(mutex_);
      live_ = before;
      if (!absl::IsAlreadyExists(recorded)) return At("that must be recorded first", recorded);
      return absl::AbortedError("this trainer is fenced: another has taken the job over");
    }
    LogWarning("a change of the job's servers has not been recorded: {}", MessageOf(recorded));
  }
  unrecorded_ = std::move(unrecorded);
  return view_ = std::move(next);
}

bool ViewDecider::Keep(Pair pair) {
  const MutexLock lock(mutex_);
  if (!live_[pair.primary] && !live_[pair.backup]) return false;
  pairs_.insert(pair);
  return true;
}

void ViewDecider::KeepOnly(Pairs pairs) {
  const MutexLock lock(mutex_);
  pairs_ = std::move(pairs);
}

bool ViewDecider::Suffice(const ServerSet& servers) const {
  const MutexLock lock(mutex_);
  return HaveEveryChunk(servers, pairs_);
}

void ViewDecider::EraseLog() {
  const MutexLock deciding(deciding_);
  if (log_) std::exchange(log_, std::nullopt)->Erase();
}

}  // namespace farstep::client
