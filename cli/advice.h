// Which options a run should use, of those that fit.

#ifndef FARSTEP_CLI_ADVICE_H_
#define FARSTEP_CLI_ADVICE_H_

#include <cstdint>
#include <vector>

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

// A format of the moments with which the state fits in the memory of so many servers.
struct SmallerMoments {
  Moments moments = Moments::kFp32;
  int servers = 0;
};

// Those with which a run that spills or lacks servers would not, or that save it a server. They
// change the numbers, so Advise never chooses them.
std::vector<SmallerMoments> SmallerMomentsFor(const Scenario& given, const Estimate& estimate);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_ADVICE_H_
