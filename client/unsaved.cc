#include "client/unsaved.h"

#include <vector>

namespace farstep::client {

void DropUnsaved(v1::Manifest& manifest) {
  auto& tensors = *manifest.mutable_tensors();
  auto& steps = *manifest.mutable_progress()->mutable_tensor_steps();
  std::vector<int> new_ids(tensors.size());
  int kept = 0;
  for (int id = 0; id < tensors.size(); ++id) {
    if (IsUnsaved(tensors[id])) continue;
    tensors.SwapElements(kept, id);
    steps[kept] = steps[id];
    new_ids[id] = kept++;
  }
  tensors.DeleteSubrange(kept, tensors.size() - kept);
  steps.Truncate(kept);
  for (v1::Shard& shard : *manifest.mutable_shards()) {
    for (v1::Range& range : *shard.mutable_ranges()) range.set_tensor(new_ids[range.tensor()]);
  }
}

}  // namespace farstep::client
