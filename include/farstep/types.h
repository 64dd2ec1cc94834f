// The values that describe a job. farstep/job.h has the operations.

#ifndef FARSTEP_TYPES_H_
#define FARSTEP_TYPES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "farstep/dtype.h"

namespace farstep {

// Servers hold tensors in chunks of this many elements, counted in row-major order.
inline constexpr int64_t kChunkElements = int64_t{1} << 18;

// How the servers update a tensor, and so what they keep for it beside its masters. The formulas
// are those of torch.optim. The numbers are those of the wire.
enum class Rule : uint8_t {
  kAdam,  // Adam and AdamW: State::kExpAvg and kExpAvgSq.
  // Never updated: Job::Write and Job::Read keep any four bytes for each element, as
  // State::kMaster. The tensor's name must begin with "~unsaved/", which keeps it out of
  // checkpoints.
  kRawBytes,
  kAmsgrad,      // Adam's, and State::kMaxExpAvgSq.
  kSgd,          // Nothing more, so it takes no momentum.
  kMomentumSgd,  // State::kMomentumBuffer, which the first step sets to the gradient.
  kLion,         // State::kExpAvg. Its weight decay is always decoupled.
  kAdagrad,      // State::kSum. It starts at zero, unless Job::Write gives it another value.
};

// How a rule's arrays are stored: in 4, 2 or 1.125 bytes for each element. The small ones are
// rounded at random and without bias, as a function of the tensor's name, its step count and the
// element. Rule::kAmsgrad cannot have kInt8.
enum class Moments : uint8_t { kFp32, kBf16, kInt8 };

constexpr std::string_view NameOf(Moments moments) {
  if (moments == Moments::kFp32) return "fp32";
  return moments == Moments::kBf16 ? "bf16" : "int8";
}

// Job::Add and Job::Move refuse a server that is too old for a tensor's rule, moments or average,
// and change nothing.
struct TensorSpec {
  std::string name;  // Unique within the job.
  std::vector<int64_t> shape;
  Dtype dtype = Dtype::kBf16;
  Rule rule = Rule::kAdam;
  Moments moments = Moments::kFp32;
  // The servers keep an fp32 moving average of the masters, from those before its first step on.
  bool average = false;
};

// Part of a tensor: `count` runs of `run` elements, the first at `offset` and each `stride` after
// the one before. A shard along any one dimension is a region.
struct Region {
  int64_t offset = 0;
  int64_t run = 0;
  int64_t stride = 0;
  int64_t count = 1;

  int64_t size() const { return run * count; }
};

// The hyper-parameters of a group of tensors, with their meanings in torch.optim. A rule ignores
// those that it does not have. The defaults are AdamW's for every rule.
struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool decoupled = true;  // AdamW. Otherwise the decay joins the gradient, as in Adam.
  bool maximize = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double lr_decay = 0;
  // The share of a tensor's average that a step keeps. A tensor that sits a step out has that of
  // rank 0's first group.
  double average_decay = 0.999;
};
using GroupOptions = AdamOptions;  // A better name for it, with any other rule.

// The factor by which the trainer multiplies its loss. The defaults leave it at one.
struct LossScale {
  double initial = 1;
  // A dynamic scale is divided by `factor`, down to `minimum`, at each overflow from the
  // `hysteresis`-th since it last grew. It is multiplied after `window` clean steps in a row.
  bool dynamic = false;
  int64_t window = 2000;
  int64_t hysteresis = 1;
  double minimum = 1;
  double factor = 2;
};

// What carries gradients and weights. All else travels by gRPC.
enum class Transport : uint8_t {
  kAuto,  // Shared memory to a server on this host, and gRPC to the others. Never UCX.
  kGrpc,
  kShm,
  kUcx,  // Neither encrypted nor authenticated, once it has been admitted.
};

// Whether a pull carries only the change in 16-bit weights. The results are the same.
enum class Deltas : uint8_t {
  kAuto,  // Where the link is slower than the coder.
  kOff,
  kOn,
};

// The form in which gradients are pushed. The two small ones take 0.53 and 0.28 of the bytes of
// 16-bit gradients. They give each 32 elements a scale, and round to its multiples at random,
// without bias. The norm is that of the rounded values, and one that is not finite stays so.
//
// The rounding is a function of the tensor's name, its step count, the element, the contributor
// (Job::SetContributor) and the pass, which counts the rank's earlier pushes to that chunk in the
// step. Elements are grouped as they lie in a buffer, afresh in each chunk.
enum class Gradients : uint8_t { kExact, kInt8, kInt4 };

constexpr std::string_view NameOf(Gradients gradients) {
  if (gradients == Gradients::kExact) return "exact";
  return gradients == Gradients::kInt8 ? "int8" : "int4";
}

// A job's counters. With the masters and moments they are its whole state.
struct Progress {
  int64_t step = 0;                   // Steps applied.
  std::vector<int64_t> tensor_steps;  // Each tensor's own count, by id.
  double loss_scale = 1;              // For the next backward pass.
  int64_t clean_steps = 0;            // In a row, since the scale last grew.
  int64_t overflows = 0;              // Since the scale last grew.
  int64_t skips_in_a_row = 0;
  // A load has begun and not ended. The job can be neither stepped, saved, moved nor resumed.
  bool loading = false;
  // The last step's StepResult::grad_norm and loss_scale. The scale is zero if they are not known.
  double last_grad_norm = 0;
  double last_loss_scale = 0;
};

}  // namespace farstep

#endif  // FARSTEP_TYPES_H_
