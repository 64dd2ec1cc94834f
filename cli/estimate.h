// What a run will need, and how long its steps will take. Arithmetic only: bench/plan.py holds
// the formulas against measurements.

#ifndef FARSTEP_CLI_ESTIMATE_H_
#define FARSTEP_CLI_ESTIMATE_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"

namespace farstep::cli {

struct ModelSize {
  int64_t parameters = 0;
  // In elements. Without the files, the tensors are taken to be small.
  int64_t largest_tensor = 0;
};

// Rates are in bytes or parameters per second.
struct Scenario {
  ModelSize model;
  std::optional<int64_t> trainable;  // Default: all.
  bool fp32 = false;                 // Of the trainers' weights.
  int nodes = 1;
  int gpus = 8;          // Of each node. Zero: one rank that trains in host memory.
  bool sharded = false;  // FSDP2 over all ranks. Otherwise each rank has the whole model.
  double compute = 0;    // Seconds of all of a step's forward and backward passes.
  int micro_batches = 1;
  // With overlap. Without it, micro-batches always add up on the trainer.
  bool accumulate_on_trainer = false;
  double link = 12.5e9;               // Of a trainer's node, in each direction.
  std::optional<double> server_link;  // Default: the same.
  double delta_ratio = 1;             // Dense bytes for each byte that is pulled.
  int64_t server_memory = int64_t{512} << 30;
  int64_t server_spill = 0;
  double disk_rate = 3e9;      // Of reads, and of writes, one after the other.
  double update_rate = 4e9;    // Of one server.
  std::optional<int> servers;  // Default: the fewest that hold the state.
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
    int for_links = 0;  // Beyond this many, the trainers' links are the narrower ones.
    int64_t bytes_per_parameter = 0;
    int64_t state = 0;     // On each: what --memory and --spill must admit.
    int64_t spilled = 0;   // The part of that on disk.
    int64_t resident = 0;  // On each: the rest, and the process's own.
    int64_t budget = 0;    // What each has room for.
  };
  // In seconds.
  struct Step {
    double push = 0;
    double update = 0;
    double pull = 0;
    ByMode<double> total;
    double delayed = 0;
    Bottleneck bottleneck = Bottleneck::kCompute;  // With overlap.
    bool waits_for_pushes = false;                 // For longer than for the pull.
  };

  int64_t trainable = 0;
  Servers servers;
  // Without activations, and without what PyTorch and CUDA take for themselves.
  ByMode<int64_t> gpu;
  ByMode<int64_t> host;
  Step step;
};

// The scenario's numbers are positive, apart from those that may be zero above.
absl::StatusOr<Estimate> EstimateRun(const Scenario& scenario);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_ESTIMATE_H_
