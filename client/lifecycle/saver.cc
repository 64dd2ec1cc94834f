#include "client/lifecycle/saver.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>

#include "checkpoint/series.h"
#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "client/lifecycle/snapshot_writer.h"
#include "common/base/log.h"

namespace farstep::client {
namespace {

// One failure may be a passing fault, and is not worth the end of a run.
constexpr int kMostFailuresInARow = 3;

}  // namespace

// All that the background needs of one save.
struct Saver::Work {
  absl::Status Run(const StateCopier& copier);

  std::string folder;
  std::string state;
  std::optional<Topic> topic;  // If other ranks may follow.
  int64_t keep = 0;            // If `folder` is a series.
  std::vector<std::string> spared;
  SnapshotWriter writer;
};

absl::Status Saver::Work::Run(const StateCopier& copier) {
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Folder made,
                           keep > 0
                               ? checkpoint::ExtendSeries(folder, writer.manifest.progress().step())
                               : checkpoint::Folder::Make(folder));
  FARSTEP_RETURN_IF_ERROR(writer.Write(copier, std::move(made)));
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

  v1::Manifest& manifest = work.writer.manifest;
  manifest.set_job(options.name);
  manifest.set_job_id(context_.server_group->join_info().job());
  *manifest.mutable_progress() = context_.progress;
  *manifest.mutable_rank_states() = context_.leader->states();
  if (manifest.rank_states().empty()) manifest.add_rank_states(work.state);
  manifest.set_saver_state(std::move(work.state));
  ServerGroup& server_group = *context_.server_group;
  work.writer.AddTensors(context_.catalog, update_order_);

  v1::FreezeRequest request;
  request.set_version(server_group.version);
  request.set_snapshot(work.writer.snapshot = ++server_group.snapshot);
  request.set_lease(2 * options.timeout);
  FARSTEP_RETURN_IF_ERROR(
      server_group.Broadcast<v1::FreezeReply>(request, server_group.timeout()).status());
  // Only now, so that a trainer that has been fenced hears of that, and claims nothing.
  return work.keep > 0 ? ClaimSeries() : absl::OkStatus();
}

absl::Status Saver::ClaimSeries() {
  if (!owner_) return absl::OkStatus();
  claimed_for_ = context_.server_group->join_info().job();
  return owner_->Claim(context_.server_group->Addresses());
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
    const uint64_t snapshot = work->writer.snapshot;
    if (status.ok()) status = work->Run(copier);
    if (work->writer.snapshot != 0) copier.Thaw(work->writer.snapshot);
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
  const Topic topic = Topic::OfJob(
      server_group,
      fmt::format("save {:x} {} {:x} {}", server_group.join_info().epoch().id(), version_,
                  checkpoint::Checksum(checkpoint::AsBytes(folder)), ++repeats_[folder]));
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
