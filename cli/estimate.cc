#include "cli/estimate.h"

#include <algorithm>
#include <cmath>

#include "client/device/staging_pool.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/spill.h"
#include "common/protocol/state_layout.h"
#include "farstep/types.h"
#include "server/host/memory_budget.h"

namespace farstep::cli {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Measured over gRPC: code and threads, and each end's frames between one rank and one server.
constexpr int64_t kServerProcess = 48 * kMiB;
constexpr int64_t kRankProcess = 20 * kMiB;
constexpr int64_t kFrames = 12 * kMiB;
constexpr int kFramesPerLink = 3;
// As the client reserves them.
constexpr int64_t kExchangePerRank = 10 * kMiB;
constexpr int64_t kGpuWindow = 256 * kMiB;
constexpr int64_t kHostWindow = 32 * kMiB;

constexpr double kBackwardShare = 2.0 / 3;
// What headers leave of a link.
constexpr double kPayloadShare = 0.97;
// Measured: what is left of that when each direction's replies queue behind the other's frames.
constexpr double kDuplexShare = 0.75;

int64_t DivideUp(int64_t total, int64_t parts) { return (total + parts - 1) / parts; }

int64_t ElementBytes(const Scenario& scenario) { return scenario.fp32 ? 4 : 2; }
int RanksPerNode(const Scenario& scenario) { return std::max(scenario.gpus, 1); }
// The nodes that push each gradient and pull each weight.
int Replicas(const Scenario& scenario) { return scenario.sharded ? 1 : scenario.nodes; }
// How often a step with overlap pushes each gradient.
int Pushes(const Scenario& scenario) {
  return scenario.accumulate_on_trainer ? 1 : scenario.micro_batches;
}

absl::StatusOr<Estimate::Servers> SizeServers(const Scenario& scenario, int64_t trainable) {
  Estimate::Servers servers;
  const bool summed = Replicas(scenario) > 1 || Pushes(scenario) > 1;
  const StateLayout& layout = LayoutOf(v1::RULE_ADAM);
  // A sum takes as much room as the slot of an fp32 tensor.
  servers.bytes_per_parameter =
      layout.HeldBytes(1, scenario.fp32 || summed ? Dtype::kFp32 : Dtype::kBf16);
  int64_t memory = server::BudgetWithin(scenario.server_memory);
  const int64_t pool = scenario.server_spill > 0 ? SpillPoolBytes(memory) : 0;
  memory -= pool;
  // Shares differ by up to a chunk, and a page for each covers the bookkeeping.
  const int64_t chunk_bytes = kChunkElements * servers.bytes_per_parameter + 4096;
  const int64_t chunks = DivideUp(trainable, kChunkElements);
  // Whole pages are spilled, and slots never are.
  const int64_t page = layout.Bytes(kChunkElements);
  const int64_t disk = scenario.server_spill / page * page;
  const int64_t chunks_each =
      std::min((memory + disk) / chunk_bytes, memory / (chunk_bytes - page));
  servers.budget = chunks_each * chunk_bytes;
  if (chunks > kMaxChunks) {
    return Invalid("a job may train at most {} parameters, not {}", kMaxChunks * kChunkElements,
                   trainable);
  }
  if (chunks_each < 1 || DivideUp(chunks, chunks_each) > kMaxServers) {
    return Invalid("{} of state does not fit on {} servers of {}; raise --server-memory",
                   FormatBytes(chunks * chunk_bytes), kMaxServers,
                   FormatBytes(scenario.server_memory));
  }
  servers.for_memory = static_cast<int>(DivideUp(chunks, chunks_each));
  servers.for_links = static_cast<int>(std::min<double>(
      std::ceil(scenario.nodes * scenario.link / scenario.server_link.value_or(scenario.link)),
      kMaxServers));
  servers.count = scenario.servers.value_or(servers.for_memory);
  servers.state = DivideUp(chunks, servers.count) * chunk_bytes;
  if (disk > 0) servers.spilled = std::max<int64_t>(servers.state - memory, 0);
  const int64_t frames = kFrames * RanksPerNode(scenario) * scenario.nodes;
  // Beyond its share of the traffic, a job's calls wait.
  servers.resident = servers.state - servers.spilled + pool + kServerProcess +
                     std::min(frames, kMaxBytesInFlight / 4);
  return servers;
}

// What one rank holds where its model is.
int64_t DeviceBytes(const Scenario& scenario, int64_t trainable, bool overlap, bool link_keeps_up) {
  const int ranks = RanksPerNode(scenario);
  const int64_t shards = scenario.sharded ? int64_t{ranks} * scenario.nodes : 1;
  const auto share = [&](int64_t count) {
    return DivideUp(count * ElementBytes(scenario), shards);
  };
  const int64_t window = overlap && scenario.gpus > 0 ? kGpuWindow : kHostWindow;
  int64_t gradients = share(trainable);
  if (scenario.accumulate_on_trainer && scenario.micro_batches > 1) {
    // All are alive, and under no_sync() FSDP2 does not shard them.
    gradients = trainable * ElementBytes(scenario);
  } else if (overlap) {
    const int64_t tensor = share(scenario.model.largest_tensor);
    // A GPU's work is queued ahead of time, so its window fills whatever the link.
    const bool one_at_a_time = link_keeps_up && scenario.gpus == 0 && tensor > 0;
    gradients = std::min(gradients, tensor + (one_at_a_time ? std::min(tensor, window) : window));
  }
  const int64_t exchange =
      ranks > 1 && !scenario.sharded ? (ranks + 1) * kExchangePerRank + window : 0;
  return share(scenario.model.parameters) + gradients + exchange;
}

Estimate::Step TimeStep(const Scenario& scenario, int64_t trainable,
                        const Estimate::Servers& sizes) {
  const int servers = sizes.count;
  const auto bytes = static_cast<double>(trainable * ElementBytes(scenario) * Replicas(scenario));
  const double trainer_links = scenario.nodes * scenario.link;
  const double server_links = servers * scenario.server_link.value_or(scenario.link);
  Estimate::Step step;
  step.push = bytes / (kPayloadShare * std::min(trainer_links, server_links));
  step.pull = step.push / (scenario.fp32 ? 1 : scenario.delta_ratio);
  const double disk = 2 * static_cast<double>(sizes.spilled) / scenario.disk_rate;
  step.update = std::max(static_cast<double>(trainable) / (servers * scenario.update_rate), disk);
  // Each chunk is pulled as soon as it is updated.
  const double refresh = std::max(step.update, step.pull);
  step.total.plain = scenario.compute + step.push + refresh;

  // Only its own backward pass hides a push, and only the first forward pass the pull.
  const double pass = scenario.compute / scenario.micro_batches;
  const double backward = kBackwardShare * pass;
  const double forward = pass - backward;
  // Two stages that work on the same tensors in turn: the shorter adds its time for one tensor.
  const double grain = std::min(
      1.0, static_cast<double>(scenario.model.largest_tensor) / static_cast<double>(trainable));
  const auto pipelined = [&](double a, double b) {
    return std::max(a, b) + grain * std::min(a, b);
  };
  const int pushes = Pushes(scenario);
  // All passes but the last.
  const double others =
      scenario.compute - pass + (pushes - 1) * (pipelined(backward, step.push) - backward);
  step.total.overlap = others + pipelined(backward, step.push) + pipelined(forward, refresh);
  // A dense pull travels beside the next push, and both have to wait for the update.
  const double both = step.push / kDuplexShare;
  step.delayed = std::max(others + forward + pipelined(backward, both),
                          step.update + (pushes - 1) * step.push + both);

  const double push_wait = pushes * (step.push - backward);
  step.waits_for_pushes = push_wait > step.pull - forward;
  if (step.push > backward || refresh > forward) {
    const bool updating = step.update > step.pull && step.update - forward > push_wait;
    const Bottleneck update = step.update == disk ? Bottleneck::kDisk : Bottleneck::kUpdate;
    step.bottleneck = updating                       ? update
                      : server_links < trainer_links ? Bottleneck::kServerLinks
                                                     : Bottleneck::kTrainerLink;
  }
  return step;
}

}  // namespace

absl::StatusOr<Estimate> EstimateRun(const Scenario& scenario) {
  Estimate estimate{.trainable = scenario.trainable.value_or(scenario.model.parameters)};
  if (estimate.trainable > scenario.model.parameters) {
    return Invalid("--trainable is {}, but the model has only {} parameters", estimate.trainable,
                   scenario.model.parameters);
  }
  if (const int ranks = scenario.nodes * RanksPerNode(scenario); ranks > kMaxRanks) {
    return Invalid("--nodes and --gpus come to {} ranks, and a job may have {}", ranks, kMaxRanks);
  }
  FARSTEP_ASSIGN_OR_RETURN(estimate.servers, SizeServers(scenario, estimate.trainable));
  estimate.step = TimeStep(scenario, estimate.trainable, estimate.servers);
  const bool keeps_up =
      estimate.step.push < kBackwardShare * scenario.compute / scenario.micro_batches;
  const ByMode<int64_t> device{
      DeviceBytes(scenario, estimate.trainable, /*overlap=*/false, keeps_up),
      DeviceBytes(scenario, estimate.trainable, /*overlap=*/true, keeps_up)};
  const int64_t rank = kRankProcess + kFrames * estimate.servers.count;
  if (scenario.gpus == 0) {
    estimate.host = {device.plain + rank, device.overlap + rank};
  } else {
    const int64_t staging =
        client::StagingPool::SizeFor(kFramesPerLink * estimate.servers.count).bytes();
    estimate.gpu = {device.plain + staging, device.overlap + staging};
    estimate.host.plain = estimate.host.overlap = scenario.gpus * (rank + staging);
  }
  return estimate;
}

}  // namespace farstep::cli
