#include "client/lifecycle/snapshot_writer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/protocol/unsaved.h"

namespace farstep::client {
namespace {

// One shard must be written within the timeout, and has a header that a message can carry.
constexpr int64_t kShardBytes = 256 << 20;
constexpr int kShardRanges = 1 << 14;

// Renumbers the other tensors. No shard has a chunk of an unsaved one.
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

}  // namespace

void SnapshotWriter::AddTensors(const Catalog& catalog, std::vector<uint32_t> order) {
  *manifest.mutable_tensors() = catalog.specs().tensors();
  for (v1::Tensor& tensor : *manifest.mutable_tensors()) {
    tensor.clear_placement();
    tensor.clear_backups();
    tensor.clear_early_weights();
  }
  manifest.set_format(checkpoint::FormatFor(manifest));
  std::vector<bool> listed(catalog.size());
  for (const uint32_t id : order) listed[id] = true;
  for (int id = 0; id < catalog.size(); ++id) {
    if (!listed[id]) order.push_back(id);
  }
  std::map<Pair, v1::Shard*> open;
  for (const uint32_t id : order) {
    const Catalog::Entry& entry = catalog[id];
    if (IsUnsaved(entry.spec)) continue;
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const Pair servers = PairOf(entry.spec, chunk);
      v1::Shard*& shard = open[servers];
      if (shard == nullptr || shard->bytes() >= kShardBytes ||
          shard->ranges_size() == kShardRanges) {
        shard = manifest.add_shards();
        writers_.push_back(servers);
      }
      checkpoint::AddChunk(id, LayoutOf(entry.spec), entry.elements, chunk, *shard);
    }
  }
}

absl::Status SnapshotWriter::WriteShard(const StateCopier& copier, const checkpoint::Draft& draft,
                                        int index, bool shared, const Batch& batch) {
  v1::Shard& shard = *manifest.mutable_shards(index);
  const std::string header = checkpoint::LayOut(manifest, shard);
  const auto [primary, backup] = writers_[index];
  absl::Status status = WriteCopy(copier, draft.folder(), primary, header, shard, shared, batch);
  if (primary == backup) return status;
  if (IsGivenUp(status)) {
    // The primary may yet be writing the other.
    shard.set_file(draft.ShardName(manifest.shards_size() + index));
    return WriteCopy(copier, draft.folder(), backup, header, shard, shared, batch);
  }
  FARSTEP_RETURN_IF_ERROR(status);
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Run> runs, checkpoint::RunsOf(shard));
  for (const checkpoint::Run& run : runs) {
    FARSTEP_RETURN_IF_ERROR(UnlessGivenUp(copier.Thaw(backup, run, snapshot, batch)));
  }
  return absl::OkStatus();
}

absl::Status SnapshotWriter::WriteCopy(const StateCopier& copier, const checkpoint::Folder& to,
                                       int server, const std::string& header, v1::Shard& shard,
                                       bool shared, const Batch& batch) const {
  if (!shared) {
    const auto fill = [&](const checkpoint::Run& run, std::span<std::byte> place) {
      if (batch.failed()) return absl::CancelledError("the save was cancelled");
      return copier.Read(server, run, snapshot, place, batch);
    };
    return checkpoint::WriteShard(to, header, fill, shard);
  }
  v1::DumpRequest request;
  request.set_snapshot(snapshot);
  request.set_folder(to.path());
  *request.mutable_shard() = shard;
  request.set_header(header);
  v1::DumpReply reply;
  FARSTEP_RETURN_IF_ERROR(copier.Send(server, std::move(request), reply, batch));
  shard.Swap(reply.mutable_shard());
  return absl::OkStatus();
}

absl::Status SnapshotWriter::Write(const StateCopier& copier, checkpoint::Folder folder) {
  checkpoint::Draft draft(std::move(folder));
  FARSTEP_RETURN_IF_ERROR(draft.Begin());
  FARSTEP_ASSIGN_OR_RETURN(const bool shared,
                           copier.AllSee(draft.folder(), draft.marker(), /*write=*/true));
  std::vector<StateCopier::Task> tasks;
  for (int index = 0; index < manifest.shards_size(); ++index) {
    manifest.mutable_shards(index)->set_file(draft.ShardName(index));
    tasks.push_back({shared ? writers_[index].primary : 0, [&, index](const Batch& batch) {
                       return WriteShard(copier, draft, index, shared, batch);
                     }});
  }
  if (absl::Status status = copier.RunAll(tasks); !status.ok()) {
    // Before the draft removes its files, so that no server makes another that lasts.
    copier.Thaw(std::exchange(snapshot, 0));
    return status;
  }
  // Writing a chunk has thawed it, which leaves those that were not written.
  if (std::ranges::any_of(manifest.tensors(), IsUnsaved)) copier.Thaw(snapshot);
  snapshot = 0;
  DropUnsaved(manifest);
  return draft.Publish(manifest);
}

}  // namespace farstep::client
