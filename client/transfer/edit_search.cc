#include "client/transfer/edit_search.h"

#include <algorithm>

namespace farstep::client {

EditSearch::EditSearch(const std::vector<PlannedFrame>& frames, ChunkLocks& chunk_locks)
    : chunk_locks_(chunk_locks) {
  for (const PlannedFrame& frame : frames) {
    if (!frame.fence) continue;
    PlannedFrame& all = groups_[frame.fence.get()].all;
    all.fence = frame.fence;
    all.slices.insert(all.slices.end(), frame.slices.begin(), frame.slices.end());
  }
}

absl::StatusOr<bool> EditSearch::Finds(const PlannedFrame& frame,
                                       const std::function<bool()>& cancelled) {
  Group& group = groups_.at(frame.fence.get());
  // Those who wait here are cancelled together with the one that searches.
  const MutexLock lock(group.mutex);
  if (!group.edited) group.edited = Search(group.all, cancelled);
  const absl::StatusOr<Edited>& edited = *group.edited;
  FARSTEP_RETURN_IF_ERROR(edited.status());
  return std::ranges::any_of(frame.slices,
                             [&](const Slice& slice) { return edited->contains(&slice.known()); });
}

absl::StatusOr<EditSearch::Edited> EditSearch::Search(const PlannedFrame& all,
                                                      const std::function<bool()>& cancelled) {
  FARSTEP_ASSIGN_OR_RETURN(const auto claim, chunk_locks_.Claim(all, cancelled));
  FARSTEP_ASSIGN_OR_RETURN(const auto staging, all.fence->pool().outbound().Take(cancelled));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, all.Checksums(staging.get()));
  Edited edited;
  for (size_t i = 0; i < checksums.size(); ++i) {
    const Catalog::Known& known = all.slices[i].known();
    if (known.checksum != checksums[i]) edited.insert(&known);
  }
  return edited;
}

}  // namespace farstep::client
