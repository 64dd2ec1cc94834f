#include <nlohmann/json.hpp>

#include "checkpoint/series.h"
#include "checkpoint/shard.h"
#include "cli/commands.h"
#include "cli/table.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "common/protocol/state_layout.h"

namespace farstep::cli {
namespace {

int64_t BytesOf(const v1::Manifest& manifest) {
  int64_t bytes = 0;
  for (const v1::Tensor& tensor : manifest.tensors()) {
    bytes += LayoutOf(tensor).Bytes(*CountElements(tensor));
  }
  return bytes;
}

int64_t ParametersOf(const v1::Manifest& manifest) {
  int64_t parameters = 0;
  for (const v1::Tensor& tensor : manifest.tensors()) parameters += *CountElements(tensor);
  return parameters;
}

void PrintJson(const checkpoint::Checkpoint& saved) {
  const v1::Manifest& manifest = saved.manifest;
  auto tensors = nlohmann::ordered_json::array();
  for (int id = 0; id < manifest.tensors_size(); ++id) {
    const v1::Tensor& tensor = manifest.tensors(id);
    const StateLayout& layout = LayoutOf(tensor);
    tensors.push_back({{"name", tensor.name()},
                       {"dtype", NameOf(DtypeOf(tensor))},
                       {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                       {"step", manifest.progress().tensor_steps(id)},
                       {"rule", kRules[layout.rule()].name},
                       {"moments", NameOf(static_cast<Moments>(layout.moments()))},
                       {"average", layout.average()}});
  }
  const nlohmann::ordered_json report = {{"folder", saved.folder.path()},
                                         {"format", manifest.format()},
                                         {"job", manifest.job()},
                                         {"step", manifest.progress().step()},
                                         {"loss_scale", manifest.progress().loss_scale()},
                                         {"ranks", manifest.rank_states_size()},
                                         {"shards", manifest.shards_size()},
                                         {"parameters", ParametersOf(manifest)},
                                         {"state_bytes", BytesOf(manifest)},
                                         {"tensors", tensors}};
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace

absl::Status InspectCheckpoint(const std::string& path, bool json) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Checkpoint saved, checkpoint::OpenCheckpoint(path));
  const v1::Manifest& manifest = saved.manifest;
  if (json) {
    PrintJson(saved);
    return absl::OkStatus();
  }
  fmt::print(
      "folder      {}\nformat      {}\njob         {}\nstep        {}\nloss scale  {}\n"
      "ranks       {}\nshards      {}\nparameters  {} ({} of state)\n\n",
      Printable(saved.folder.path()), manifest.format(),
      manifest.job().empty() ? "(unnamed)" : Printable(manifest.job()), manifest.progress().step(),
      manifest.progress().loss_scale(), manifest.rank_states_size(), manifest.shards_size(),
      ParametersOf(manifest), FormatBytes(BytesOf(manifest)));
  std::vector<Row> rows = {{"    STEP", "TYPE", "NAME"}};
  for (int id = 0; id < manifest.tensors_size(); ++id) {
    const v1::Tensor& tensor = manifest.tensors(id);
    rows.push_back({fmt::format("{:>8}", manifest.progress().tensor_steps(id)), TypeOf(tensor),
                    Printable(tensor.name())});
  }
  PrintTable(rows);
  return absl::OkStatus();
}

absl::Status VerifyCheckpoint(const std::string& path) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Checkpoint saved, checkpoint::OpenCheckpoint(path));
  int damaged = 0;
  for (const v1::Shard& shard : saved.manifest.shards()) {
    const absl::Status status =
        checkpoint::ReadShard(saved.folder, shard, [](auto&&...) { return absl::OkStatus(); });
    if (status.ok()) continue;
    fmt::print(stderr, "farstep: {}\n", MessageOf(status));
    ++damaged;
  }
  if (damaged > 0) {
    return BadFile("{} of {} shards cannot be loaded", damaged, saved.manifest.shards_size());
  }
  fmt::print("{} is whole: step {}, {}\n", Quoted(saved.folder.path()),
             saved.manifest.progress().step(), FormatBytes(BytesOf(saved.manifest)));
  return absl::OkStatus();
}

}  // namespace farstep::cli
