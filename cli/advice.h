// Which options a run should use, of those that fit.

#ifndef FARSTEP_CLI_ADVICE_H_
#define FARSTEP_CLI_ADVICE_H_

#include <cstdint>

#include "cli/estimate.h"

namespace farstep::cli {

enum class Verdict : uint8_t { kUse, kNotNeeded, kNothingFits };

struct RunAdvice {
  Verdict verdict = Verdict::kNothingFits;
  // It differs from the given one in its sharding, streaming, checkpointing, place to accumulate,
  // early weights and number of servers at most.
  Scenario scenario;
  // With kUse:
  Estimate estimate;
  bool from_files = false;  // The ranks cannot each build the model in host memory.
  // With kNotNeeded: what a rank needs with PyTorch's own optimizer.
  int64_t without_farstep = 0;
};

// On the GPUs, the trainers' hosts and the servers, with overlap.
bool Fits(const Scenario& scenario, const Estimate& estimate);

// Changes as little of the script as it must, and then takes the fastest place to accumulate, and
// early weights if they save time.
RunAdvice Advise(const Scenario& given, const Estimate& estimate);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_ADVICE_H_
