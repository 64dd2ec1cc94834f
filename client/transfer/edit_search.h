#ifndef FARSTEP_CLIENT_TRANSFER_EDIT_SEARCH_H_
#define FARSTEP_CLIENT_TRANSFER_EDIT_SEARCH_H_

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "client/transfer/chunk_locks.h"
#include "client/transfer/frame_planner.h"
#include "common/base/mutex.h"

namespace farstep::client {

// Finds which of a transfer's weights on GPUs have been edited, with one launch and one wait for
// all that follow one stream. The first of their frames to ask does the work. Thread-safe.
class EditSearch {
 public:
  // Borrows `chunk_locks`.
  EditSearch(const std::vector<PlannedFrame>& frames, ChunkLocks& chunk_locks);

  // Whether any of the frame's weights differed from those that are known, at some time after its
  // fence. That has passed. The caller holds no claim and no buffer.
  absl::StatusOr<bool> Finds(const PlannedFrame& frame, const std::function<bool()>& cancelled);

 private:
  using Edited = std::set<const Catalog::Known*>;

  // The weights that follow one stream.
  struct Group {
    PlannedFrame all;
    Mutex mutex;
    std::optional<absl::StatusOr<Edited>> edited ABSL_GUARDED_BY(mutex);
  };

  absl::StatusOr<Edited> Search(const PlannedFrame& all, const std::function<bool()>& cancelled);

  ChunkLocks& chunk_locks_;
  std::map<const Fence*, Group> groups_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_EDIT_SEARCH_H_
