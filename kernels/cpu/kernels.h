// Arithmetic on host memory, dispatched at run time to the best instruction set of this CPU.
//
// No pointer needs more than its element's alignment. Within one instruction set, an element's
// result depends neither on its position nor on the length or alignment of the call. Narrowing
// rounds to nearest even, overflows to infinity and keeps a NaN a NaN.

#ifndef FARSTEP_KERNELS_CPU_KERNELS_H_
#define FARSTEP_KERNELS_CPU_KERNELS_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "farstep/dtype.h"

namespace farstep::kernels {

// One tensor's update in one step. The kernel derives its fp32 constants from these in double.
struct AdamStep {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool decoupled = true;  // AdamW; otherwise the decay joins the gradient, as in Adam.
  double grad_scale = 1;  // Unscales, averages and clips. Negative to maximize.
  int64_t step = 1;       // The tensor's step count, this step included.
};

struct AdamSpans {
  int64_t size = 0;
  const void* gradient = nullptr;
  Dtype gradient_dtype = Dtype::kBf16;
  float* master = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  // May start at `gradient` or before it, provided that its dtype is no wider. Nothing else may
  // overlap. With null, AdamUpdate writes only the state.
  void* weight = nullptr;
  Dtype weight_dtype = Dtype::kBf16;
};

// Widens and scales the gradient, takes PyTorch's Adam or AdamW step and writes the rounded master,
// in one pass. The gradient's dtype is the weight's or fp32. fp32 subnormals count as zero, since
// decaying moments would otherwise slow every later step; the caller's floating-point mode is kept.
// All stores are complete on return.
//
//   g = gradient * grad_scale
//   g = g + weight_decay * w           Adam only
//   w = w * (1 - lr * weight_decay)    AdamW only
//   m = lerp(m, g, 1 - beta1)
//   v = beta2 * v + (1 - beta2) * g * g
//   w = w - lr / (1 - beta1^step) * m / (sqrt(v) / sqrt(1 - beta2^step) + eps)
//
// The division by sqrt(1 - beta2^step) is a multiplication, so the last bit can differ from
// PyTorch's. It can also differ between instruction sets: sse4 and scalar have no fused
// multiply-add. With eps = 0, a subnormal v divides by zero.
void AdamUpdate(const AdamStep& step, const AdamSpans& spans);

// Writes the weights that AdamUpdate would, bit for bit, and leaves the state as it is. The weights
// must not overlap the gradient. From kLeastStreamBytes on they may bypass the cache.
void AdamWeights(const AdamStep& step, const AdamSpans& spans);

// The sum of squares, within 1e-6 relative for any finite input, and independent of alignment.
// It is finite exactly when every element is.
double SumOfSquares(const void* values, Dtype dtype, int64_t size);

// to[i] = from[i].
void Widen(const void* from, Dtype dtype, int64_t size, float* to);

// sum[i] += from[i].
void Accumulate(const void* from, Dtype dtype, int64_t size, float* sum);

// to[i] = from[i], rounded exactly as AdamUpdate rounds.
void Narrow(const float* from, int64_t size, Dtype dtype, void* to);

// master[i] = weight[i] wherever weight[i] and the rounded master[i] differ in any bit.
void AdoptEdits(const void* weight, Dtype dtype, int64_t size, float* master);

// The sum of ChecksumTerm (kernels/checksum.h) over the bytes' little-endian 64-bit words, the last
// one padded with zeros. The same on every instruction set. Any alignment. With `offset`, a
// multiple of 8, it is the share of bytes that lie so far into a longer span.
uint64_t Checksum(const void* bytes, int64_t size, int64_t offset = 0);

// Copies `size` bytes without reading `to` into the cache, which saves a third of the memory
// traffic where it will not be used soon. All stores are complete on return.
void StreamCopy(const void* from, int64_t size, void* to);
// These two also return the SumOfSquares, or the Checksum, of what they copy. It is the same to the
// bit, and is computed while the copy waits for memory.
double StreamCopyAndSumSquares(const void* from, Dtype dtype, int64_t size, void* to);
uint64_t StreamCopyAndChecksum(const void* from, int64_t size, void* to);
// Below this a plain copy is faster.
inline constexpr int64_t kLeastStreamBytes = 64 << 10;

// The instruction sets that this build and this CPU both have, best first, out of "avx512", "avx2",
// "sse4", "neon" and "scalar".
std::vector<std::string_view> AvailableInstructionSets();

// The one in use: the best, unless another was forced.
std::string_view InstructionSet();

// Makes the whole process use `name`. Returns false, and changes nothing, if it is not available.
// Must not run beside a kernel.
[[nodiscard]] bool ForceInstructionSet(std::string_view name);

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_KERNELS_H_
