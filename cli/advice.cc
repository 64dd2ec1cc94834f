#include "cli/advice.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "cli/activations.h"

namespace farstep::cli {
namespace {

// Of two places to accumulate, the later must gain this much, and so must early weights.
constexpr double kWorthwhile = 0.98;
// In a scenario: as large a budget for streaming as fits.
constexpr int64_t kAnyBudget = -1;

int64_t DeviceCapacity(const Scenario& run) {
  return run.gpus > 0 ? run.gpu_memory : run.host_memory;
}

// In the order of what they cost. Streaming is last, since every pass then waits for the link.
std::vector<Scenario> Layouts(const Scenario& given) {
  std::vector<Scenario> layouts;
  const auto add = [&](bool sharded, int64_t device_memory, bool checkpointing) {
    Scenario& run = layouts.emplace_back(given);
    run.sharded = sharded;
    run.device_memory = device_memory;
    run.checkpointing = checkpointing;
    run.early_weights = false;
  };
  for (const bool checkpointing : {given.checkpointing, true}) {
    add(given.sharded, given.device_memory, checkpointing);
    add(false, 0, checkpointing);
    if (given.nodes * given.ranks_per_node() > 1) add(true, 0, checkpointing);
  }
  for (const bool checkpointing : {given.checkpointing, true})
    add(false, kAnyBudget, checkpointing);
  return layouts;
}

// In whole GiB where that is enough for two layers. Zero if not even those fit.
int64_t LargestBudget(Scenario run) {
  constexpr int64_t kUnit = 1 << 20;
  constexpr int64_t kRound = 1024;
  const int64_t least = 2 * std::max(LayerBytes(run), LargestTensorBytes(run)) / kUnit + 1;
  int64_t fitting = least - 1;
  int64_t too_large = std::max(least, run.model.parameters * run.element_bytes() / kUnit) + 1;
  while (too_large - fitting > 1) {
    const int64_t middle = (fitting + too_large) / 2;
    run.device_memory = middle * kUnit;
    const absl::StatusOr<Estimate> estimate = EstimateRun(run);
    (estimate.ok() && Shortfalls(run, *estimate).empty() ? fitting : too_large) = middle;
  }
  const int64_t round = fitting / kRound * kRound;
  return fitting < least ? 0 : kUnit * (round >= least ? round : fitting);
}

// The run has at least `servers`, and more only if `may_grow`.
std::optional<RunAdvice> Try(Scenario run, int servers, bool may_grow) {
  const bool chooses_budget = run.device_memory == kAnyBudget;
  if (chooses_budget) run.device_memory = 1;
  run.servers = servers;
  absl::StatusOr<Estimate> estimate = EstimateRun(run);
  if (!estimate.ok()) return std::nullopt;
  run.accumulate_on = estimate->accumulate_on;
  if (may_grow) run.servers = std::max(servers, estimate->servers.for_memory);
  if (chooses_budget) run.device_memory = LargestBudget(run);
  if (chooses_budget && run.device_memory == 0) return std::nullopt;
  estimate = EstimateRun(run);
  if (!estimate.ok() || !Fits(run, *estimate)) return std::nullopt;
  const int64_t copies = run.ranks_per_node() * run.model.parameters * run.element_bytes();
  const bool is_held_already = run.gpus == 0 && !run.sharded && run.device_memory == 0;
  return RunAdvice{
      .verdict = Verdict::kUse,
      .scenario = run,
      .estimate = *estimate,
      .from_files = !is_held_already && estimate->host_total + copies > run.host_memory};
}

std::optional<RunAdvice> BestWith(const Scenario& given, int servers, bool may_grow) {
  for (Scenario run : Layouts(given)) {
    std::optional<RunAdvice> best;
    // kAuto is the host only with room to spare. The last two take the GPU's memory.
    for (const Accumulation place : {Accumulation::kAuto, Accumulation::kServers,
                                     Accumulation::kGpu, Accumulation::kTrainer}) {
      if (place == Accumulation::kGpu && run.gpus == 0) continue;
      run.accumulate_on = place;
      const std::optional<RunAdvice> advice = Try(run, servers, may_grow);
      if (advice && (!best || advice->estimate.step.total.overlap <
                                  kWorthwhile * best->estimate.step.total.overlap)) {
        best = advice;
      }
    }
    if (best) return best;
  }
  return std::nullopt;
}

// They are not worth another server, nor more state on its disk. Without a step's time nothing
// tells whether they are faster, so it is as `asked`.
RunAdvice WithEarlyWeightsIfFaster(RunAdvice advice, bool asked) {
  Scenario run = advice.scenario;
  run.early_weights = true;
  const absl::StatusOr<Estimate> early = EstimateRun(run);
  if (!early.ok() || !Fits(run, *early)) return advice;
  if (run.compute > 0 ? early->step.total.overlap < kWorthwhile * advice.estimate.step.total.overlap
                      : asked) {
    advice.scenario = run;
    advice.estimate = *early;
  }
  return advice;
}

// Mixed precision, as the frameworks have it: the gradients and all of the state in fp32.
int64_t BytesWithoutFarstep(const Scenario& run, int64_t trainable) {
  int64_t each = 4 + StateLayout(run.rule, v1::MOMENTS_FP32, run.average).Bytes(1);
  if (run.shards() == 1 && !run.fp32) each += 2;                        // Autocast's copy.
  if (!run.sharded && run.nodes * run.ranks_per_node() > 1) each += 4;  // DDP's buckets.
  const int64_t frozen = (run.model.parameters - trainable) * run.element_bytes();
  return WithWorkingMemory(run, (trainable * each + frozen) / run.shards());
}

}  // namespace

bool Fits(const Scenario& scenario, const Estimate& estimate) {
  return estimate.servers.count >= estimate.servers.for_memory &&
         Shortfalls(scenario, estimate).empty();
}

RunAdvice Advise(const Scenario& given, const Estimate& estimate) {
  std::optional<RunAdvice> best;
  if (given.servers) best = BestWith(given, *given.servers, /*may_grow=*/false);
  // Sums on the servers, which the advice may do without, can take a server more.
  Scenario usual = given;
  usual.accumulate_on = Accumulation::kAuto;
  const int servers = EstimateRun(usual).value_or(estimate).servers.count;
  if (!best) best = BestWith(given, servers, /*may_grow=*/true);
  // Without servers, nothing would serve the readers.
  if (best && given.publish) return WithEarlyWeightsIfFaster(*best, given.early_weights);
  // Farstep does help if it saves the run from computing its activations twice.
  for (const Scenario& run : Layouts(given)) {
    if (run.device_memory != 0 || (best && run.checkpointing && !best->scenario.checkpointing)) {
      continue;
    }
    if (const int64_t bytes = BytesWithoutFarstep(run, estimate.trainable);
        bytes <= DeviceCapacity(run)) {
      return {.verdict = Verdict::kNotNeeded, .scenario = run, .without_farstep = bytes};
    }
  }
  return best ? WithEarlyWeightsIfFaster(*best, given.early_weights) : RunAdvice{.scenario = given};
}

std::vector<SmallerMoments> SmallerMomentsFor(const Scenario& given, const Estimate& estimate) {
  const Estimate::Servers& now = estimate.servers;
  const bool is_short = now.spilled > 0 || now.count < now.for_memory;
  int most = is_short ? now.count : now.for_memory - 1;
  Scenario run = given;
  run.server_spill = 0;
  std::vector<SmallerMoments> found;
  for (const v1::Moments moments : {v1::MOMENTS_BF16, v1::MOMENTS_INT8}) {
    run.moments = moments;
    if (run.layout().Bytes(kChunkElements) >= given.layout().Bytes(kChunkElements)) continue;
    const absl::StatusOr<Estimate> smaller = EstimateRun(run);
    if (!smaller.ok() || smaller->servers.for_memory > most) continue;
    found.push_back({static_cast<Moments>(moments), smaller->servers.for_memory});
    most = smaller->servers.for_memory - 1;
  }
  return found;
}

}  // namespace farstep::cli
