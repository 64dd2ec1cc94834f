#include "client/lifecycle/saver.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>

#include "checkpoint/manifest.h"
#include "checkpoint/series.h"
#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "client/transfer/state_copier.h"
#include "common/base/log.h"
#include "common/protocol/unsaved.h"

namespace farstep::client {
namespace {

// One shard must be written within the timeout, and has a header that a message can carry.
constexpr int64_t kShardBytes = 256 << 20;
constexpr int kShardRanges = 1 << 14;
// One failure may be a passing fault, and is not worth the end of a run.
constexpr int kMostFailuresInARow = 3;

// Gives each server's chunks shards of their own, with the tensors in `order` first.
void AddShards(const Catalog& catalog, std::vector<uint32_t> order, int servers,
               v1::Manifest& manifest, std::vector<int>& writers) {
  std::vector<bool> listed(catalog.size());
  for (const uint32_t id : order) listed[id] = true;
  for (int id = 0; id < catalog.size(); ++id) {
    if (!listed[id]) order.push_back(id);
  }
  std::vector<v1::Shard*> open(servers);
  for (const uint32_t id : order) {
    const Catalog::Entry& entry = catalog[id];
    if (IsUnsaved(entry.spec)) continue;
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const auto server = static_cast<int>(entry.spec.placement(chunk));
      v1::Shard*& shard = open[server];
      if (shard == nullptr || shard->bytes() >= kShardBytes ||
          shard->ranges_size() == kShardRanges) {
        shard = manifest.add_shards();
        writers.push_back(server);
      }
      checkpoint::AddChunk(id, LayoutOf(entry.spec), entry.elements, chunk, *shard);
    }
  }
}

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

// All that the background needs of one save.
struct Saver::Work {
  absl::Status Run(const StateCopier& copier);
  absl::Status WriteShard(const StateCopier& copier, const checkpoint::Folder& to, int index,
                          bool shared, const Batch& batch);

  std::string folder;
  std::string state;
  std::optional<Topic> topic;  // If other ranks may follow.
  int64_t keep = 0;            // If `folder` is a series.
  std::vector<std::string> spared;
  uint64_t snapshot = 0;
  v1::Manifest manifest;
  std::vector<int> writers;  // By shard.
};

absl::Status Saver::Work::WriteShard(const StateCopier& copier, const checkpoint::Folder& to,
                                     int index, bool shared, const Batch& batch) {
  v1::Shard& shard = *manifest.mutable_shards(index);
  std::string header = checkpoint::LayOut(manifest, shard);
  if (!shared) {
    const auto fill = [&](const checkpoint::Run& run, std::span<std::byte> place) {
      if (batch.failed()) return absl::CancelledError("the save was cancelled");
      return copier.Read(writers[index], run, snapshot, place, batch);
    };
    return checkpoint::WriteShard(to, header, fill, shard);
  }
  v1::DumpRequest request;
  request.set_snapshot(snapshot);
  request.set_folder(to.path());
  *request.mutable_shard() = shard;
  request.set_header(std::move(header));
  v1::DumpReply reply;
  FARSTEP_RETURN_IF_ERROR(copier.Send(writers[index], std::move(request), reply, batch));
  shard.Swap(reply.mutable_shard());
  return absl::OkStatus();
}

absl::Status Saver::Work::Run(const StateCopier& copier) {
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Folder made,
                           keep > 0 ? checkpoint::ExtendSeries(folder, manifest.progress().step())
                                    : checkpoint::Folder::Make(folder));
  checkpoint::Draft draft(std::move(made));
  FARSTEP_RETURN_IF_ERROR(draft.Begin());
  FARSTEP_ASSIGN_OR_RETURN(const bool shared,
                           copier.AllSee(draft.folder(), draft.marker(), /*write=*/true));
  std::vector<StateCopier::Task> tasks;
  for (int index = 0; index < manifest.shards_size(); ++index) {
    manifest.mutable_shards(index)->set_file(draft.ShardName(index));
    tasks.push_back({shared ? writers[index] : 0, [&, index](const Batch& batch) {
                       return WriteShard(copier, draft.folder(), index, shared, batch);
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
  FARSTEP_RETURN_IF_ERROR(draft.Publish(manifest));
  if (keep == 0) return absl::OkStatus();
  if (const absl::Status status = checkpoint::PruneSeries(folder, keep, spared); !status.ok()) {
    LogWarning("old checkpoints are kept: {}", MessageOf(status));
  }
  return absl::OkStatus();
}

absl::Status Saver::Begin(Work& work) {
  FARSTEP_RETURN_IF_ERROR(Finish());
  const JobOptions& options = context_.options;
  if (context_.progress.loading()) return HalfLoaded();
  std::error_code ignored;
  if (!options.checkpoints.folder.empty()) {
    const std::string series = checkpoint::SeriesOf(options.checkpoints.folder, options.name);
    // A manifest at the top of a series would hide it.
    if (work.folder.empty() || std::filesystem::equivalent(work.folder, series, ignored)) {
      work.folder = series;
      work.keep = options.checkpoints.keep;
      work.spared = spared_;
    }
  }
  if (work.folder.empty()) {
    return Invalid("a save needs a folder, unless the job has a series (checkpoint=)");
  }
  // The program may change its folder while the save goes on.
  work.folder = std::filesystem::current_path(ignored) / work.folder;

  v1::Manifest& manifest = work.manifest;
  manifest.set_job(options.name);
  manifest.set_job_id(context_.server_group->join_info().job());
  *manifest.mutable_tensors() = context_.catalog.specs().tensors();
  for (v1::Tensor& tensor : *manifest.mutable_tensors()) {
    tensor.clear_placement();
    tensor.clear_early_weights();
  }
  manifest.set_format(checkpoint::FormatFor(manifest));
  *manifest.mutable_progress() = context_.progress;
  *manifest.mutable_rank_states() = context_.leader->states();
  if (manifest.rank_states().empty()) manifest.add_rank_states(work.state);
  manifest.set_saver_state(std::move(work.state));
  ServerGroup& server_group = *context_.server_group;
  AddShards(context_.catalog, update_order_, server_group.size(), manifest, work.writers);

  v1::FreezeRequest request;
  request.set_version(server_group.version);
  request.set_snapshot(work.snapshot = ++server_group.snapshot);
  request.set_lease(2 * options.timeout);
  FARSTEP_RETURN_IF_ERROR(
      server_group.Broadcast<v1::FreezeReply>(request, server_group.timeout()).status());
  // Only now, so that a trainer that has been fenced hears of that, and claims nothing.
  return work.keep > 0 ? ClaimSeries() : absl::OkStatus();
}

absl::Status Saver::ClaimSeries() {
  if (!owner_) return absl::OkStatus();
  const v1::JoinInfo& join_info = context_.server_group->join_info();
  claimed_for_ = join_info.job();
  return owner_->Claim({join_info.servers().begin(), join_info.servers().end()});
}

std::shared_ptr<Batch> Saver::Lead(std::shared_ptr<Work> work) {
  const absl::Status begun = Begin(*work);
  auto batch = std::make_shared<Batch>(1, context_.options.interrupted);
  const StateCopier copier(*context_.server_group, [raw = batch.get()] { return raw->failed(); });
  const auto conclude = [work, copier, begun,
                         step = context_.progress.step()](absl::Status status) {
    std::optional<Heartbeat> heartbeat;
    if (work->topic) heartbeat.emplace(*work->topic, copier.timeout());
    status.Update(begun);
    const uint64_t snapshot = work->snapshot;
    if (status.ok()) status = work->Run(copier);
    if (work->snapshot != 0) copier.Thaw(work->snapshot);
    if (snapshot != 0) copier.ReportSave(snapshot, status.ok());
    // Nobody may be waiting for it.
    if (!status.ok()) LogWarning("step {} has not been saved: {}", step, MessageOf(status));
    if (heartbeat) heartbeat->Finish(status);
    return status;
  };
  if (!lane_) lane_.emplace(1);
  const absl::Status queued = lane_->Add([batch, conclude] {
    bool ran = false;
    batch->Run([&] {
      ran = true;
      return conclude(absl::OkStatus());
    });
    if (!ran) conclude(absl::CancelledError("the save was cancelled")).IgnoreError();
  });
  if (!queued.ok()) batch->Fail(conclude(queued));
  return saves_.emplace_back(std::move(batch));
}

Transfer Saver::Save(const std::string& folder, const std::string& state) {
  ServerGroup& server_group = *context_.server_group;
  if (std::exchange(version_, server_group.version) != server_group.version) repeats_.clear();
  const Topic topic{
      &server_group.client(0), server_group.Stamp(0),
      fmt::format("save {:x} {} {:x} {}", server_group.join_info().epoch().id(), version_,
                  checkpoint::Checksum(checkpoint::AsBytes(folder)), ++repeats_[folder])};
  if (context_.leader) {
    auto work = std::make_shared<Work>(Work{folder, state});
    if (context_.options.ranks > 1) work->topic = topic;
    std::erase_if(unheard_, [](const auto& save) {
      return save->heard || (save->Done() && !save->failed());
    });
    return Transfer(unheard_.emplace_back(Lead(std::move(work))));
  }
  std::erase_if(saves_, [](const auto& save) { return save->Done(); });
  auto batch = std::make_shared<Batch>(1, context_.options.interrupted);
  if (!lane_) lane_.emplace(1);
  const absl::Status queued = lane_->Add([batch, topic, timeout = server_group.timeout()] {
    batch->Run([&] {
      const auto result = topic.Follow(timeout, [&] { return batch->failed(); });
      if (result.ok()) return At("rank 0", FromWire(*result));
      return At("rank 0 saves for all, and must be given the same folder", result.status());
    });
  });
  if (!queued.ok()) batch->Fail(queued);
  return Transfer(saves_.emplace_back(std::move(batch)));
}

absl::Status Saver::Opened() {
  const JobOptions& options = context_.options;
  if (!context_.leader || options.checkpoints.folder.empty()) return absl::OkStatus();
  if (!options.name.empty()) {
    owner_.emplace(checkpoint::SeriesOf(options.checkpoints.folder, options.name));
    // A full disk must not keep a job from being resumed. Each save tries again.
    if (const absl::Status status = ClaimSeries(); !status.ok()) {
      LogWarning("the series of checkpoints has not been claimed: {}", MessageOf(status));
    }
    return absl::OkStatus();
  }
  FARSTEP_ASSIGN_OR_RETURN(spared_, checkpoint::ListSeries(options.checkpoints.folder));
  return absl::OkStatus();
}

void Saver::Loaded(const std::string& path) {
  if (std::ranges::count(spared_, path) > 0) spared_.clear();
}

absl::Status Saver::TakeUnheard() {
  absl::Status status;
  for (const auto& save : std::exchange(unheard_, {})) {
    if (!save->heard) status.Update(At("a background save has failed", save->Wait()));
  }
  return status;
}

absl::Status Saver::TakeRepeatedFailure() {
  absl::Status last;
  for (; !periodic_.empty() && periodic_.front()->Done(); periodic_.pop_front()) {
    const absl::Status status = periodic_.front()->Wait();
    if (absl::IsCancelled(status)) continue;
    failures_in_a_row_ = status.ok() ? 0 : failures_in_a_row_ + 1;
    last = status;
  }
  if (failures_in_a_row_ < kMostFailuresInARow) return absl::OkStatus();
  return BadFile(
      "the last {} periodic saves have failed, so a server's death would cost all steps since; the "
      "job is intact at step {}. Mend the cause, or save elsewhere: {}",
      std::exchange(failures_in_a_row_, 0), context_.progress.step(), MessageOf(last));
}

void Saver::Stepped(const v1::Outcome& outcome) {
  if (!context_.leader || outcome.updated().empty()) return;
  update_order_.assign(outcome.updated().begin(), outcome.updated().end());
  // After a move. If this fails, so does the next save, which reports it.
  if (claimed_for_ != context_.server_group->join_info().job()) ClaimSeries().IgnoreError();
  const int64_t every = context_.options.checkpoints.every;
  if (every > 0 && outcome.progress().step() % every == 0) {
    periodic_.push_back(Lead(std::make_shared<Work>()));
  }
}

absl::Status Saver::Finish() {
  absl::Status interrupt;
  for (const auto& save : saves_) {
    if (save->Done()) continue;
    if (const absl::Status status = save->Wait(); absl::IsCancelled(status)) interrupt = status;
  }
  Cancel();
  return interrupt;
}

void Saver::Cancel() {
  for (const auto& save : std::exchange(saves_, {})) save->Cancel();
  lane_.reset();
}

}  // namespace farstep::client
