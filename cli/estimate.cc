#include "cli/estimate.h"

#include <algorithm>
#include <cmath>

#include "cli/activations.h"
#include "client/device/staging_pool.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/protocol/coding.h"
#include "common/protocol/limits.h"
#include "common/protocol/spill.h"
#include "farstep/types.h"
#include "kernels/quantize.h"
#include "server/host/memory_budget.h"
#include "server/store/published_chunk.h"

namespace farstep::cli {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Measured over gRPC: code and threads, and each end's frames between one rank and one server.
constexpr int64_t kServerProcess = 48 * kMiB;
constexpr int64_t kRankProcess = 20 * kMiB;
constexpr int64_t kFrames = 12 * kMiB;
constexpr int kFramesPerLink = 3;
// A guess: Python, PyTorch, CUDA and the data loader.
constexpr int64_t kGpuRankOnHost = 4096 * kMiB;
// As the client reserves them.
constexpr int64_t kExchangePerRank = 10 * kMiB;
constexpr int64_t kGpuWindow = 256 * kMiB;
constexpr int64_t kHostWindow = 32 * kMiB;
constexpr int64_t kBuffersOfHostSum = 24 * kMiB;
constexpr int64_t kBuffersOfGpuSum = 8 * kMiB;

constexpr double kBackwardShare = 2.0 / 3;
// What headers leave of a link.
constexpr double kPayloadShare = 0.97;
// Measured: what is left of that when each direction's replies queue behind the other's frames.
constexpr double kDuplexShare = 0.75;
// The two passes of early weights against one update, as measured where loads set the speed. Where
// stores cost as much as loads, the first is nearer 16 / 28.
constexpr double kWeightsPassShare = 0.75;
constexpr double kStatePassShare = 0.95;
// By v1::Moments: the most that an update gains on fp32's, since their coding takes arithmetic.
// bench/rules.py holds Adam's kernels to these.
constexpr std::array kMostSpeedUp = {1.0, 1.25, 1.0};

int64_t DivideUp(int64_t total, int64_t parts) { return (total + parts - 1) / parts; }

// The nodes that push each gradient and pull each weight.
int PushingNodes(const Scenario& scenario) { return scenario.sharded ? 1 : scenario.nodes; }
// How often a step with overlap pushes each gradient.
int Pushes(const Scenario& scenario) {
  return scenario.accumulate_on == Accumulation::kServers ? scenario.micro_batches : 1;
}
int64_t GradientBytes(const Scenario& scenario, int64_t trainable) {
  if (scenario.gradients == Gradients::kExact) return trainable * scenario.element_bytes();
  return kernels::QuantizedBytes(trainable, CodeBits(CodingOf(scenario.gradients)));
}
bool AddsUpOn(const Scenario& scenario, Accumulation place) {
  return scenario.accumulate_on == place && scenario.micro_batches > 1;
}
// The fp32 sum of the part of the gradient that one rank pushes.
int64_t SumBytes(const Scenario& scenario, int64_t trainable) {
  return 4 * DivideUp(trainable, scenario.sharded ? scenario.shards() : scenario.ranks_per_node());
}

// An update's time against that of Adam with fp32 moments, by the memory that each moves.
double UpdateCost(const StateLayout& layout) {
  const auto moved = [](const StateLayout& of) {
    return 2.0 * static_cast<double>(of.HeldBytes(kChunkElements, Dtype::kBf16));
  };
  const double in_fp32 = moved(StateLayout(layout.rule(), v1::MOMENTS_FP32, layout.average()));
  return std::max(moved(layout), in_fp32 / kMostSpeedUp[layout.moments()]) / moved(StateLayout());
}

// Of one chunk. Like a slot, they are never spilled.
int64_t PublishedBytes(const Scenario& scenario) {
  if (!scenario.publish) return 0;
  return (scenario.average ? 2 : 1) *
         server::PublishedChunk::Bytes(kChunkElements, scenario.fp32 ? Dtype::kFp32 : Dtype::kBf16);
}

absl::StatusOr<Estimate::Servers> SizeServers(const Scenario& scenario, int64_t trainable) {
  Estimate::Servers servers;
  const bool summed = PushingNodes(scenario) > 1 || Pushes(scenario) > 1;
  const StateLayout layout = scenario.layout();
  const int64_t page = layout.Bytes(kChunkElements);
  // A sum takes as much room as the slot of an fp32 tensor.
  const int64_t slots =
      layout.SlotBytes(kChunkElements, scenario.fp32 || summed ? Dtype::kFp32 : Dtype::kBf16) +
      (scenario.early_weights ? kChunkElements * scenario.element_bytes() : 0) +
      PublishedBytes(scenario);
  servers.bytes_per_parameter =
      static_cast<double>(scenario.replicas * (page + slots)) / kChunkElements;
  int64_t memory = server::BudgetWithin(scenario.server_memory);
  const int64_t pool = scenario.server_spill > 0 ? SpillPoolBytes(memory, page) : 0;
  memory -= pool;
  // Streamed weights that are frozen take their own size, and count here as so many pages.
  const int64_t frozen = scenario.device_memory > 0 ? scenario.model.parameters - trainable : 0;
  const int64_t frozen_chunks = DivideUp(frozen * scenario.element_bytes(), page);
  const int64_t chunks = DivideUp(trainable, kChunkElements) + frozen_chunks;
  const double frozen_share = static_cast<double>(frozen_chunks) / static_cast<double>(chunks);
  // On average, since those have no slot. Shares differ by up to a chunk, and 4 KiB for each covers
  // the bookkeeping.
  const int64_t chunk_bytes =
      page + std::llround((1 - frozen_share) * static_cast<double>(slots)) + 4096;
  // Streamed weights that are pulled while their slot holds a sum have a copy beside their page.
  const double copy = scenario.device_memory > 0 && summed
                          ? (1 - frozen_share) * kChunkElements * scenario.element_bytes()
                          : 0;
  // Whole pages are spilled, and slots never are.
  const int64_t disk = scenario.server_spill / (page + std::llround(copy)) * page;
  const int64_t chunks_each =
      std::min((memory + disk) / chunk_bytes, memory / (chunk_bytes - page));
  servers.budget = chunks_each * chunk_bytes;
  if (chunks > kMaxChunks) {
    return Invalid("a job may train at most {} parameters, not {}", kMaxChunks * kChunkElements,
                   trainable);
  }
  const int64_t held = chunks * scenario.replicas;
  if (chunks_each < 1 || DivideUp(held, chunks_each) > kMaxServers) {
    return Invalid("{} of state does not fit on {} servers of {}; raise --server-memory",
                   FormatBytes(held * chunk_bytes), kMaxServers,
                   FormatBytes(scenario.server_memory));
  }
  servers.for_memory = std::max(static_cast<int>(DivideUp(held, chunks_each)), scenario.replicas);
  servers.for_links = static_cast<int>(
      std::min<double>(std::ceil(scenario.replicas * scenario.nodes * scenario.link /
                                 scenario.server_link.value_or(scenario.link)),
                       kMaxServers));
  servers.count = scenario.servers.value_or(servers.for_memory);
  servers.state = DivideUp(held, servers.count) * chunk_bytes;
  if (disk > 0) servers.spilled = std::max<int64_t>(servers.state - memory, 0);
  servers.frozen = std::llround(frozen_share * static_cast<double>(servers.spilled));
  servers.copies = std::llround(copy * static_cast<double>(servers.spilled) / page);
  // A server forwards to each of the others as a rank would push.
  const int peers = scenario.replicas > 1 ? servers.count - 1 : 0;
  const int64_t frames = kFrames * (scenario.ranks_per_node() * scenario.nodes + peers);
  // Beyond its share of the traffic, a job's calls wait.
  servers.resident = servers.state - servers.spilled + pool + kServerProcess +
                     std::min(frames, kMaxBytesInFlight / 4);
  return servers;
}

// What one rank holds where its model is.
int64_t DeviceBytes(const Scenario& scenario, int64_t trainable, bool overlap, bool link_keeps_up) {
  const int ranks = scenario.ranks_per_node();
  const auto share = [&](int64_t count) {
    return DivideUp(count * scenario.element_bytes(), scenario.shards());
  };
  const int64_t window = overlap && scenario.gpus > 0 ? kGpuWindow : kHostWindow;
  int64_t gradients = share(trainable);
  if (AddsUpOn(scenario, Accumulation::kTrainer)) {
    // All are alive, and under no_sync() FSDP2 does not shard them.
    gradients = trainable * scenario.element_bytes();
  } else if (overlap) {
    const int64_t tensor = share(scenario.model.largest_tensor);
    // A GPU's work is queued ahead of time, so its window fills whatever the link.
    const bool one_at_a_time = link_keeps_up && scenario.gpus == 0 && tensor > 0;
    gradients = std::min(gradients, tensor + (one_at_a_time ? std::min(tensor, window) : window));
  }
  const int64_t exchange =
      ranks > 1 && !scenario.sharded ? (ranks + 1) * kExchangePerRank + window : 0;
  if (overlap && AddsUpOn(scenario, Accumulation::kGpu)) {
    gradients += SumBytes(scenario, trainable) + kBuffersOfGpuSum;
  }
  const int64_t weights =
      scenario.device_memory > 0 ? scenario.device_memory : share(scenario.model.parameters);
  return weights + gradients + exchange;
}

Estimate::Step TimeStep(const Scenario& scenario, int64_t trainable,
                        const Estimate::Servers& sizes) {
  const int servers = sizes.count;
  const double trainer_links = scenario.nodes * scenario.link;
  const double server_links = servers * scenario.server_link.value_or(scenario.link);
  Estimate::Step step;
  const auto over = [&](double links, int64_t bytes) {
    return static_cast<double>(bytes) / (kPayloadShare * links / PushingNodes(scenario));
  };
  const int64_t dense_bytes = trainable * scenario.element_bytes();
  const int64_t gradient_bytes = GradientBytes(scenario, trainable);
  const double dense = over(std::min(trainer_links, server_links), dense_bytes);
  // A gradient enters a server once for each copy.
  const double push_links = server_links / scenario.replicas;
  step.push = over(std::min(trainer_links, push_links), gradient_bytes);
  step.pull = dense / (scenario.fp32 ? 1 : scenario.delta_ratio);
  const double disk =
      static_cast<double>(2 * (sizes.spilled - sizes.frozen) + sizes.copies) / scenario.disk_rate;
  const double update_rate =
      servers * scenario.update_rate / UpdateCost(scenario.layout()) / scenario.replicas;
  step.update = std::max(static_cast<double>(trainable) / update_rate, disk);
  // Spilled state is updated in one pass.
  const bool early = scenario.early_weights && sizes.spilled == 0;
  const double weights_ready = early ? kWeightsPassShare * step.update : step.update;
  const double state_written = weights_ready + (early ? kStatePassShare * step.update : 0);
  // Each chunk is pulled as soon as it has its weights.
  const double refresh = std::max(weights_ready, step.pull);
  step.total.plain = scenario.compute + step.push + refresh;
  if (scenario.compute > 0) step.total.plain = std::max(step.total.plain, state_written);

  // Streaming fetches what the budget cannot keep, in every forward and every backward pass.
  const auto weights = static_cast<double>(scenario.model.parameters * scenario.element_bytes());
  const double fetched =
      scenario.device_memory > 0
          ? std::max(1 - static_cast<double>(scenario.device_memory) / weights, 0.0)
          : 0;
  // On average over the passes: in the first micro-batch, trained weights are still in their slots.
  const double copies_read = static_cast<double>(sizes.copies) * (1 - 1.0 / Pushes(scenario));
  const double stream_disk = fetched * scenario.nodes *
                             (static_cast<double>(sizes.frozen) + copies_read) / scenario.replicas /
                             scenario.disk_rate;
  step.stream = std::max(stream_disk, fetched * weights * scenario.nodes /
                                          (kPayloadShare * std::min(trainer_links, server_links)));

  // Only its own backward pass hides a push, and only the first forward pass the pull.
  const double computed = scenario.compute / scenario.micro_batches;
  const double backward = std::max(kBackwardShare * computed, step.stream);
  const double forward = std::max(computed - kBackwardShare * computed, step.stream);
  const double pass = forward + backward;
  // Two stages that work on the same tensors in turn: the shorter adds its time for one tensor.
  const double grain = std::min(
      1.0, static_cast<double>(scenario.model.largest_tensor) / static_cast<double>(trainable));
  const auto pipelined = [&](double a, double b) {
    return std::max(a, b) + grain * std::min(a, b);
  };
  const int pushes = Pushes(scenario);
  // All passes but the last.
  const double others = (scenario.micro_batches - 1) * pass +
                        (pushes - 1) * (pipelined(backward, step.push) - backward);
  step.total.overlap = std::max(
      others + pipelined(backward, step.push) + pipelined(forward, refresh), state_written);
  // A dense pull travels beside the next push, and both have to wait for the update.
  // It also shares the way out of the servers with the gradients that they forward.
  const double outward = over(server_links, dense_bytes + (scenario.replicas - 1) * gradient_bytes);
  const double both = std::max({dense, step.push, outward}) - step.push + step.push / kDuplexShare;
  step.delayed = std::max(others + forward + pipelined(backward, both),
                          state_written + (pushes - 1) * step.push + both);
  // Neither of the other modes goes with streaming.
  if (scenario.device_memory > 0) step.total.plain = step.delayed = step.total.overlap;

  const double push_wait = pushes * (step.push - backward);
  step.waits_for_pushes = push_wait > step.pull - forward;
  const Bottleneck links = (step.waits_for_pushes ? push_links : server_links) < trainer_links
                               ? Bottleneck::kServerLinks
                               : Bottleneck::kTrainerLink;
  if (step.stream > computed - kBackwardShare * computed) {
    step.bottleneck = step.stream == stream_disk ? Bottleneck::kDisk : links;
  } else if (step.push > backward || refresh > forward) {
    const bool updating = weights_ready > step.pull && weights_ready - forward > push_wait;
    const Bottleneck update = step.update == disk ? Bottleneck::kDisk : Bottleneck::kUpdate;
    step.bottleneck = updating ? update : links;
  }
  return step;
}

// The scenario names a place to accumulate.
absl::StatusOr<Estimate> EstimateWithPlace(const Scenario& scenario) {
  Estimate estimate{.trainable = scenario.trainable.value_or(scenario.model.parameters),
                    .accumulate_on = scenario.accumulate_on};
  if (estimate.trainable > scenario.model.parameters) {
    return Invalid("--trainable is {}, but the model has only {} parameters", estimate.trainable,
                   scenario.model.parameters);
  }
  FARSTEP_RETURN_IF_ERROR(CheckLayout(scenario.rule, scenario.moments, scenario.average));
  if (scenario.sharded && scenario.device_memory > 0) {
    return Invalid("streaming does not go with FSDP2; leave out --sharded or --device-memory");
  }
  if (const int ranks = scenario.nodes * scenario.ranks_per_node(); ranks > kMaxRanks) {
    return Invalid("--nodes and --gpus come to {} ranks, and a job may have {}", ranks, kMaxRanks);
  }
  if (scenario.servers.value_or(scenario.replicas) < scenario.replicas) {
    return Invalid("--replicas {0} needs at least {0} servers; raise --server-count",
                   scenario.replicas);
  }
  FARSTEP_ASSIGN_OR_RETURN(estimate.servers, SizeServers(scenario, estimate.trainable));
  estimate.gradient_bytes = GradientBytes(scenario, estimate.trainable);
  estimate.forwarded_bytes =
      estimate.gradient_bytes * (scenario.replicas - 1) * PushingNodes(scenario) * Pushes(scenario);
  estimate.checkpoint_bytes = scenario.layout().Bytes(estimate.trainable);
  estimate.step = TimeStep(scenario, estimate.trainable, estimate.servers);
  const bool keeps_up =
      estimate.step.push < kBackwardShare * scenario.compute / scenario.micro_batches;
  const ByMode<int64_t> device{
      DeviceBytes(scenario, estimate.trainable, /*overlap=*/scenario.device_memory > 0, keeps_up),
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
  if (AddsUpOn(scenario, Accumulation::kHost)) {
    estimate.host.overlap +=
        scenario.ranks_per_node() * (SumBytes(scenario, estimate.trainable) + kBuffersOfHostSum);
  }
  if (scenario.gpus == 0) {
    estimate.host_total = WithWorkingMemory(scenario, estimate.host.overlap);
  } else {
    estimate.gpu_total = WithWorkingMemory(scenario, estimate.gpu.overlap);
    estimate.host_total = estimate.host.overlap + scenario.gpus * kGpuRankOnHost;
  }
  return estimate;
}

}  // namespace

absl::StatusOr<Estimate> EstimateRun(const Scenario& scenario) {
  if (scenario.accumulate_on != Accumulation::kAuto) return EstimateWithPlace(scenario);
  Scenario chosen = scenario;
  chosen.accumulate_on = Accumulation::kHost;
  FARSTEP_ASSIGN_OR_RETURN(const Estimate on_host, EstimateWithPlace(chosen));
  // As the frameworks decide: half of the sum, and 1 GiB, are to spare.
  const int64_t sum = scenario.ranks_per_node() * SumBytes(scenario, on_host.trainable);
  if (on_host.host_total + sum / 2 + 1024 * kMiB <= scenario.host_memory) return on_host;
  chosen.accumulate_on = Accumulation::kServers;
  return EstimateWithPlace(chosen);
}

std::vector<std::string> Shortfalls(const Scenario& scenario, const Estimate& estimate) {
  std::vector<std::string> found;
  const auto check = [&](const char* place, int64_t needs, int64_t has) {
    if (needs <= has) return;
    found.push_back(
        fmt::format("{} needs about {}, and has {}", place, FormatBytes(needs), FormatBytes(has)));
  };
  check("each GPU", estimate.gpu_total, scenario.gpu_memory);
  check("each trainer host", estimate.host_total, scenario.host_memory);
  if (scenario.device_memory > 0) {
    check("the budget for streaming",
          (scenario.checkpointing ? 2 : 1) * LargestTensorBytes(scenario), scenario.device_memory);
  }
  return found;
}

}  // namespace farstep::cli
