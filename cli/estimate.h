// What a run will need, and how long its steps will take. Arithmetic only: bench/plan.py holds
// the formulas against measurements.

#ifndef FARSTEP_CLI_ESTIMATE_H_
#define FARSTEP_CLI_ESTIMATE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/state_layout.h"
#include "farstep/types.h"

namespace farstep::cli {

// Of a transformer. All but the layers are elements for each token.
struct ModelShape {
  double layers = 0;
  double hidden = 0;
  double vocabulary = 0;
  double queries = 0;
  double keys = 0;
  double feed_forward = 0;  // Of all the experts that a token meets.
};

struct ModelSize {
  int64_t parameters = 0;
  // In elements. Without the files, the tensors are taken to be small.
  int64_t largest_tensor = 0;
  std::optional<ModelShape> shape;  // From the config.
};

// Where the gradients of a step's micro-batches add up.
enum class Accumulation : uint8_t { kAuto, kHost, kGpu, kServers, kTrainer };
inline constexpr std::array<std::string_view, 5> kAccumulationNames = {"auto", "host", "gpu",
                                                                       "servers", "trainer"};

// Rates are in bytes or parameters per second.
struct Scenario {
  ModelSize model;
  std::optional<int64_t> trainable;  // Default: all.
  bool fp32 = false;                 // Of the trainers' weights.
  v1::Rule rule = v1::RULE_ADAM;
  v1::Moments moments = v1::MOMENTS_FP32;
  bool average = false;
  int nodes = 1;
  int gpus = 8;          // Of each node. Zero: one rank that trains in host memory.
  bool sharded = false;  // FSDP2 over all ranks. Otherwise each rank has the whole model.
  double compute = 0;    // Seconds of all of a step's forward and backward passes.
  int micro_batches = 1;
  // With overlap. Without it, micro-batches always add up on the trainer.
  Accumulation accumulate_on = Accumulation::kServers;
  int64_t tokens = 4096;       // Of a rank's micro-batch.
  bool checkpointing = false;  // Of activations.
  int64_t device_memory = 0;   // The budget for streaming, which is off with zero.
  int64_t gpu_memory = int64_t{80} << 30;
  int64_t host_memory = int64_t{512} << 30;  // Of a trainer's node.
  double link = 12.5e9;                      // Of a trainer's node, in each direction.
  std::optional<double> server_link;         // Default: the same.
  double delta_ratio = 1;                    // Dense bytes for each byte that is pulled.
  Gradients gradients = Gradients::kExact;
  int64_t server_memory = int64_t{512} << 30;
  int64_t server_spill = 0;
  double disk_rate = 3e9;      // Of reads, and of writes, one after the other.
  double update_rate = 4e9;    // Of one server, for Adam with fp32 moments.
  std::optional<int> servers;  // Default: the fewest that hold the state.
  bool early_weights = false;
  bool publish = false;
  int replicas = 1;

  StateLayout layout() const { return StateLayout(rule, moments, average); }
  int64_t element_bytes() const { return fp32 ? 4 : 2; }
  int ranks_per_node() const { return gpus > 0 ? gpus : 1; }
  int shards() const { return sharded ? nodes * ranks_per_node() : 1; }
};

// For a figure that depends on whether farstep.overlap is used.
template <typename Value>
struct ByMode {
  Value plain{};
  Value overlap{};
};

enum class Bottleneck : uint8_t { kCompute, kTrainerLink, kServerLinks, kUpdate, kDisk };

struct Estimate {
  struct Servers {
    int count = 0;
    int for_memory = 0;
    int for_links = 0;               // Beyond this many, the trainers' links are the narrower ones.
    double bytes_per_parameter = 0;  // Of all copies.
    int64_t state = 0;               // On each: what --memory and --spill must admit.
    int64_t spilled = 0;             // The part of that on disk.
    int64_t frozen = 0;    // The part of `spilled` that is frozen weights, and never updated.
    int64_t copies = 0;    // On that disk too: the weights of spilled state, for streaming.
    int64_t resident = 0;  // On each: the rest, and the process's own.
    int64_t budget = 0;    // What each has room for.
  };
  // In seconds.
  struct Step {
    double push = 0;
    double update = 0;
    double pull = 0;
    double stream = 0;  // What one forward or backward pass fetches.
    ByMode<double> total;
    double delayed = 0;
    Bottleneck bottleneck = Bottleneck::kCompute;  // With overlap.
    bool waits_for_pushes = false;                 // For longer than for the pull.
  };

  int64_t trainable = 0;
  int64_t gradient_bytes = 0;   // Of one push of the whole gradient.
  int64_t forwarded_bytes = 0;  // From primaries to backups, in a step with overlap.
  int64_t checkpoint_bytes = 0;
  Accumulation accumulate_on = Accumulation::kServers;  // Never kAuto.
  Servers servers;
  // Without activations, and without what PyTorch and CUDA take for themselves.
  ByMode<int64_t> gpu;
  ByMode<int64_t> host;
  // With overlap, and with those.
  int64_t gpu_total = 0;
  int64_t host_total = 0;
  Step step;
};

// The scenario's numbers are positive, apart from those that may be zero above.
absl::StatusOr<Estimate> EstimateRun(const Scenario& scenario);

// What does not fit on a GPU or a trainer's host, a sentence each. The servers are left out.
std::vector<std::string> Shortfalls(const Scenario& scenario, const Estimate& estimate);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_ESTIMATE_H_
