#ifndef FARSTEP_SERVER_JOB_UNCOMMITTED_WRITES_H_
#define FARSTEP_SERVER_JOB_UNCOMMITTED_WRITES_H_

#include <cstdint>
#include <set>
#include <utility>

namespace farstep::server {

// Whether a job's masters and moments hold edits or writes that its trainers have not finished.
// Those take effect frame by frame and cannot be undone, so a takeover must hear of them.
// Not thread-safe.
class UncommittedWrites {
 public:
  bool any() const { return any_; }

  // A frame has changed a tensor that the last commit counts.
  void Add() { any_ = true; }
  // The attempt was given up, so more may have been meant to follow, whatever its ranks say later.
  void Abandon() {
    abandoned_ = any_;
    finished_ranks_.clear();
  }
  // One of `ranks` has left with all its pushes delivered.
  void Finish(uint32_t rank, int ranks) {
    finished_ranks_.insert(rank);
    if (!abandoned_ && std::cmp_equal(finished_ranks_.size(), ranks)) Accept();
  }
  // The trainers have made the state their own, by a commit or a save.
  void Accept() { any_ = abandoned_ = false; }

 private:
  bool any_ = false;
  bool abandoned_ = false;
  std::set<uint32_t> finished_ranks_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_UNCOMMITTED_WRITES_H_
