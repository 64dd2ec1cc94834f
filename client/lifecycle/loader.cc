#include "client/lifecycle/loader.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "checkpoint/convert.h"
#include "checkpoint/damage.h"
#include "checkpoint/series.h"
#include "client/base/proto_convert.h"
#include "client/transfer/state_copier.h"
#include "common/base/log.h"
#include "common/protocol/unsaved.h"

namespace farstep::client {
namespace {

using checkpoint::Checkpoint;

// How many tensors go from one layout to another, by the names of the two.
using Conversions = std::map<std::pair<std::string, std::string>, int>;

// Renumbers the manifest's tensors as the job does, which must have the same ones, apart from the
// `optional`.
absl::StatusOr<Conversions> Fit(const RankContext& context, const std::set<std::string>& optional,
                                Checkpoint& saved) {
  Conversions conversions;
  const Catalog& catalog = context.catalog;
  v1::Manifest& manifest = saved.manifest;
  const std::string where = Quoted(saved.folder.path());
  std::map<std::string, int> saved_ids;
  for (const v1::Tensor& tensor : manifest.tensors())
    saved_ids.emplace(tensor.name(), saved_ids.size());
  std::vector<int> ids(manifest.tensors_size(), -1);
  v1::Progress progress = manifest.progress();
  progress.clear_tensor_steps();
  for (int id = 0; id < catalog.size(); ++id) {
    const v1::Tensor& own = catalog[id].spec;
    if (IsUnsaved(own)) {
      progress.add_tensor_steps(0);
      continue;
    }
    const auto found = saved_ids.find(own.name());
    if (found == saved_ids.end()) {
      // After a load that failed midway, its state may be half written.
      if (optional.contains(own.name()) && !context.progress.loading()) {
        progress.add_tensor_steps(context.progress.tensor_steps(id));
        continue;
      }
      return Invalid(
          "{} has no tensor {}; its names are like {}. Load into the model as it was, and unfreeze "
          "or add tensors afterwards; an optimizer that has done so already must be made anew",
          where, Quoted(own.name()), Quoted(saved_ids.empty() ? "" : saved_ids.begin()->first));
    }
    const v1::Tensor& tensor = manifest.tensors(found->second);
    const StateLayout& from = LayoutOf(tensor);
    const StateLayout& to = LayoutOf(own);
    if (from.rule() != to.rule()) {
      return Invalid(
          "tensor {} has the update rule {} in the job, but {} in {}. Load it into that optimizer, "
          "or start from its weights alone (`farstep checkpoint export`)",
          Quoted(own.name()), kRules[to.rule()].name, kRules[from.rule()].name, where);
    }
    if (!from.SameState(to)) ++conversions[{from.Name(), to.Name()}];
    if (!std::ranges::equal(own.shape(), tensor.shape())) {
      return Invalid("tensor {} is {} in the job, but {} in {}", Quoted(own.name()), TypeOf(own),
                     TypeOf(tensor), where);
    }
    ids[found->second] = id;
    progress.add_tensor_steps(manifest.progress().tensor_steps(found->second));
  }
  for (int id = 0; id < manifest.tensors_size(); ++id) {
    const std::string& name = manifest.tensors(id).name();
    if (ids[id] >= 0 || optional.contains(name)) continue;
    return Invalid(
        "{} has tensor {}, which the optimizer has not. Load into an optimizer with the saved "
        "tensors, and freeze or remove some afterwards",
        where, Quoted(name));
  }
  *manifest.mutable_progress() = std::move(progress);
  *manifest.mutable_tensors() = catalog.specs().tensors();
  for (v1::Shard& shard : *manifest.mutable_shards()) {
    google::protobuf::RepeatedPtrField<v1::Range> wanted;
    for (v1::Range& range : *shard.mutable_ranges()) {
      if (ids[range.tensor()] < 0) continue;
      range.set_tensor(ids[range.tensor()]);
      wanted.Add(std::move(range));
    }
    shard.mutable_ranges()->Swap(&wanted);
  }
  return conversions;
}

// A scale that does not adapt is the trainer's to choose.
v1::Progress ProgressOf(const v1::Manifest& manifest, const LossScale& scale) {
  v1::Progress progress = manifest.progress();
  if (!scale.dynamic) progress.set_loss_scale(scale.initial);
  return progress;
}

// Reads a checkpoint whose manifest has the job's numbers and placements.
class Reading {
 public:
  Reading(ServerGroup& server_group, const Checkpoint& saved)
      : server_group_(server_group), saved_(saved) {}

  // Finds what is missing or truncated, and who can read the files.
  absl::Status Prepare() {
    const auto& shards = saved_.manifest.shards();
    for (const v1::Shard& shard : shards) {
      FARSTEP_RETURN_IF_ERROR(checkpoint::OpenShard(saved_.folder, shard).status());
    }
    if (shards.empty()) return absl::OkStatus();
    // A shard's name is random, so it serves as the marker, even where nothing can be written.
    FARSTEP_ASSIGN_OR_RETURN(shared_,
                             StateCopier(server_group_, server_group_.options().interrupted)
                                 .AllSee(saved_.folder, shards[0].file(), /*write=*/false));
    return absl::OkStatus();
  }

  absl::Status Run(bool check_only) const {
    const StateCopier copier(server_group_, server_group_.options().interrupted);
    std::vector<StateCopier::Task> tasks;
    for (const v1::Shard& shard : saved_.manifest.shards()) {
      for (auto& [server, share] : Shares(shard)) {
        tasks.push_back(
            {shared_ ? server : 0, [&, to = server, own = std::move(share)](const Batch& batch) {
               return UnlessGivenUp(Read(copier, to, own, check_only, batch));
             }});
      }
    }
    return copier.RunAll(tasks);
  }

 private:
  // The shard with each server's ranges alone.
  std::map<int, v1::Shard> Shares(const v1::Shard& shard) const {
    v1::Shard empty = shard;
    empty.clear_ranges();
    std::map<int, v1::Shard> shares;
    for (const v1::Range& range : shard.ranges()) {
      const Pair pair = PairOf(saved_.manifest.tensors(static_cast<int>(range.tensor())),
                               range.begin() / kChunkElements);
      for (const int server : std::set{pair.primary, pair.backup}) {
        *shares.try_emplace(server, empty).first->second.add_ranges() = range;
      }
    }
    return shares;
  }

  absl::Status Read(const StateCopier& copier, int server, const v1::Shard& share, bool check_only,
                    const Batch& batch) const {
    if (shared_) {
      v1::LoadRequest request;
      request.set_folder(saved_.folder.path());
      *request.mutable_shard() = share;
      request.set_check_only(check_only);
      v1::LoadReply reply;
      absl::Status status = copier.Send(server, std::move(request), reply, batch);
      if (!absl::IsUnknown(status)) return status;
      // The fault may be the server's, or that of its way to the storage.
      const absl::Status own = ReadHere(copier, server, share, /*check_only=*/true, batch);
      return checkpoint::IsDamage(own) ? own : status;
    }
    return ReadHere(copier, server, share, check_only, batch);
  }

  absl::Status ReadHere(const StateCopier& copier, int server, const v1::Shard& share,
                        bool check_only, const Batch& batch) const {
    const auto wanted = [&](uint32_t id) {
      return &LayoutOf(saved_.manifest.tensors(static_cast<int>(id)));
    };
    const auto write = [&](const checkpoint::Run& run, checkpoint::Bytes bytes) {
      return copier.Write(server, run, bytes, batch);
    };
    return checkpoint::ReadShard(
        saved_.folder, share, [&](const checkpoint::Run& run, checkpoint::Bytes bytes) {
          if (batch.failed()) return absl::CancelledError("the load was cancelled");
          return check_only ? absl::OkStatus()
                            : checkpoint::VisitConverted(run, bytes, wanted, write);
        });
  }

  ServerGroup& server_group_;
  const Checkpoint& saved_;
  bool shared_ = false;
};

// The job has no commit, so whoever finds it half filled removes it.
absl::Status Restore(RankContext& context, const std::string& path) {
  FARSTEP_ASSIGN_OR_RETURN(Checkpoint saved, checkpoint::OpenCheckpoint(path));
  v1::TensorList tensors;
  tensors.mutable_tensors()->Swap(saved.manifest.mutable_tensors());
  for (v1::Tensor& tensor : *tensors.mutable_tensors()) {
    tensor.clear_placement();
    tensor.clear_backups();
  }
  FARSTEP_RETURN_IF_ERROR(context.leader->Admit(tensors));
  *saved.manifest.mutable_tensors() = tensors.tensors();
  Reading reading(*context.server_group, saved);
  FARSTEP_RETURN_IF_ERROR(reading.Prepare());
  FARSTEP_RETURN_IF_ERROR(reading.Run(/*check_only=*/false));
  for (const v1::Tensor& tensor : tensors.tensors())
    FARSTEP_RETURN_IF_ERROR(context.catalog.Add(tensor));
  return context.Rewrite(ProgressOf(saved.manifest, context.options.loss_scale),
                         saved.manifest.rank_states());
}

}  // namespace

absl::StatusOr<v1::Report> ListSaved(const std::string& folder) {
  const absl::StatusOr<Checkpoint> saved = checkpoint::OpenCheckpoint(folder);
  v1::Report report;
  if (saved.ok()) {
    *report.mutable_tensors() = saved->manifest.tensors();
    *report.mutable_saved_states() = saved->manifest.rank_states();
    report.set_saver_state(saved->manifest.saver_state());
  } else {
    *report.mutable_refusal() = ToWire(saved.status());
  }
  return report;
}

absl::StatusOr<v1::Report> Load(RankContext& context, const std::string& folder,
                                const std::vector<std::string>& optional) {
  v1::Report report;
  const uint64_t attempt = context.server_group->attempt;
  const absl::Status status = [&]() -> absl::Status {
    FARSTEP_ASSIGN_OR_RETURN(Checkpoint saved, checkpoint::OpenCheckpoint(folder));
    FARSTEP_ASSIGN_OR_RETURN(const Conversions conversions,
                             Fit(context, {optional.begin(), optional.end()}, saved));
    Reading reading(*context.server_group, saved);
    FARSTEP_RETURN_IF_ERROR(reading.Prepare());
    // Only state that training has made is worth reading everything twice.
    if (context.progress.step() > 0 && !context.progress.loading()) {
      FARSTEP_RETURN_IF_ERROR(reading.Run(/*check_only=*/true));
    }
    FARSTEP_RETURN_IF_ERROR(context.Discard());
    v1::Progress loading = context.progress;
    loading.set_loading(true);
    FARSTEP_RETURN_IF_ERROR(context.Rewrite(loading, {}));
    // With replicas, that commit may have relocated chunks.
    *saved.manifest.mutable_tensors() = context.catalog.specs().tensors();
    FARSTEP_RETURN_IF_ERROR(reading.Run(/*check_only=*/false));
    for (const auto& [names, tensors] : conversions) {
      LogWarning("the state of {} tensors in {} has been converted from ({}) to ({})", tensors,
                 Quoted(saved.folder.path()), names.first, names.second);
    }
    report.set_folder(saved.folder.path());
    report.set_saver_state(saved.manifest.saver_state());
    return context.Rewrite(ProgressOf(saved.manifest, context.options.loss_scale),
                           saved.manifest.rank_states());
  }();
  if (!status.ok() && !absl::IsUnknown(status) && !absl::IsInvalidArgument(status)) return status;
  if (context.server_group->attempt != attempt) *report.mutable_job_state() = context.job_state();
  if (!status.ok()) {
    const char* left = context.progress.loading()
                           ? "the optimizer is of no use until a load succeeds"
                           : "nothing has changed";
    *report.mutable_refusal() = ToWire(Reworded(status, MessageOf(status) + "; " + left));
  }
  return report;
}

absl::StatusOr<v1::Report> RestoreFromSeries(RankContext& context) {
  const JobOptions& options = context.options;
  const std::string series = checkpoint::SeriesOf(options.checkpoints.folder, options.name);
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> paths, checkpoint::ListSeries(series));
  absl::Status status = BadFile("it has none");
  for (const std::string& path : paths) {
    status = Restore(context, path);
    if (status.ok()) {
      LogWarning("job {} has been restored to step {} from {}", Quoted(options.name),
                 context.progress.step(), Quoted(path));
      // Only now: had a fault of the storage hit them all, the next try would find no checkpoint.
      for (const std::string& damaged : std::span(paths.data(), &path)) {
        if (const absl::Status renamed = checkpoint::SetAside(damaged); !renamed.ok()) {
          LogWarning("a damaged checkpoint stays in its series: {}", MessageOf(renamed));
        }
      }
      v1::Report report;
      *report.mutable_job_state() = context.job_state();
      report.set_folder(path);
      return report;
    }
    if (!absl::IsUnknown(status)) return status;
    if (!checkpoint::IsDamage(status)) {
      return BadFile(
          "job {} has not been restored: {}. That checkpoint may well be whole; resume once it can "
          "be read, or move {} away to go back to an older one",
          Quoted(options.name), MessageOf(status), Quoted(path));
    }
    LogWarning("a checkpoint is passed over: {}", MessageOf(status));
    FARSTEP_RETURN_IF_ERROR(context.Discard());
    FARSTEP_RETURN_IF_ERROR(context.leader->Trim());
  }
  return At(fmt::format("job {} is lost, and {} has no whole checkpoint", Quoted(options.name),
                        Quoted(series)),
            status);
}

}  // namespace farstep::client
