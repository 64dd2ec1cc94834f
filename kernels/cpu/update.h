// One step of any update rule, with moments in any format, in one pass over memory.
//
// What kernels.h says of AdamUpdate's rounding, subnormals and floating-point mode holds here too.
// With w the master and g = gradient * grad_scale, the rules are PyTorch's:
//
//   Adam          as AdamUpdate, to the bit
//   Amsgrad       as Adam, but the step divides by the root of top = max(top, v)
//   Sgd           g = g + weight_decay * w
//                 w = w - lr * g
//   MomentumSgd   g = g + weight_decay * w
//                 b = fresh ? g : momentum * b + (1 - dampening) * g
//                 w = w - lr * (nesterov ? g + momentum * b : b)
//                 With no momentum it is Sgd, and leaves b alone.
//   Lion          w = w * (1 - lr * weight_decay) - lr * sign(lerp(m, g, 1 - beta1))
//                 m = lerp(m, g, 1 - beta2)
//   Adagrad       g = g + weight_decay * w
//                 s = s + g * g
//                 w = w - lr / (1 + (step - 1) * lr_decay) * g / (sqrt(s) + eps)
//
// The master moves by the new moments before they are rounded. bf16 and int8 moments are then
// rounded up or down at random, without bias, since rounding to nearest would lose a decay of 0.1%
// a step. The choice depends only on the key, the step, the array and the element's index.

#ifndef FARSTEP_KERNELS_CPU_UPDATE_H_
#define FARSTEP_KERNELS_CPU_UPDATE_H_

#include <array>
#include <cstdint>
#include <string_view>

#include "farstep/dtype.h"
#include "kernels/cpu/moments.h"

namespace farstep::kernels {

enum class Rule : uint8_t { kAdam, kAmsgrad, kSgd, kMomentumSgd, kLion, kAdagrad };

inline constexpr int kMostMoments = 3;

// In PyTorch's names, Adam has exp_avg and exp_avg_sq, and Amsgrad then max_exp_avg_sq. MomentumSgd
// has momentum_buffer, Lion exp_avg and Adagrad sum.
constexpr int MomentCount(Rule rule) {
  if (rule == Rule::kAdam) return 2;
  if (rule == Rule::kAmsgrad) return 3;
  return rule == Rule::kSgd ? 0 : 1;
}

constexpr MomentSign SignOf(Rule rule, int moment) {
  return moment > 0 || rule == Rule::kAdagrad ? MomentSign::kUnsigned : MomentSign::kSigned;
}

// Why the pair must not be used, or nothing if it may. Over 20,000 steps at beta2 = 0.999,
// Amsgrad's steps become up to 20% too short in int8, and up to 3% in bf16.
constexpr std::string_view WhyUnsound(Rule rule, MomentFormat format) {
  if (rule != Rule::kAmsgrad || format != MomentFormat::kInt8) return {};
  return "amsgrad's maximum would keep the peaks of int8's rounding noise, and shrink every step";
}

// One tensor's update in one step. A rule ignores the options that it does not have.
struct RuleStep {
  Rule rule = Rule::kAdam;
  double lr = 0;
  double weight_decay = 0;
  double grad_scale = 1;  // Unscales, averages and clips. Negative to maximize.
  int64_t step = 1;       // The tensor's step count, this step included.

  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  bool decoupled = true;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double lr_decay = 0;
  // It is the tensor's first step, so a momentum buffer is still zeroed memory.
  bool fresh = false;

  // average = lerp(fresh ? old master : average, new master, 1 - average_decay)
  double average_decay = 0;
  // Differs between tensors, and is the same for one on every server and after every restart.
  uint64_t key = 0;
};

// A range of one tensor, aligned to MomentAlignment(format). Every pointer is to the range's start.
struct RuleSpans {
  int64_t first = 0;  // The index in the tensor.
  int64_t size = 0;
  const void* gradient = nullptr;
  Dtype gradient_dtype = Dtype::kBf16;  // The weight's, or fp32.
  float* master = nullptr;
  MomentFormat format = MomentFormat::kFp32;
  std::array<void*, kMostMoments> moments{};
  float* average = nullptr;  // Optional.
  // May start at `gradient` or before it. Nothing else may overlap. With null, Update writes only
  // the state.
  void* weight = nullptr;
  Dtype weight_dtype = Dtype::kBf16;
};

// Takes the step, and writes the new masters as weights, rounded as Narrow rounds. Within one
// instruction set, no bit depends on how the tensor is cut into ranges.
void Update(const RuleStep& step, const RuleSpans& spans);

// Writes the weights that Update would, bit for bit, and nothing else. They must not overlap the
// gradient.
void PreviewUpdate(const RuleStep& step, const RuleSpans& spans);

// Moves the average as Update would, for masters that stay as they are.
void UpdateAverage(double decay, const float* master, int64_t size, float* average);

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_UPDATE_H_
