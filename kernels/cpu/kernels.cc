#include "kernels/cpu/kernels.h"

#include <cassert>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "farstep/dtype.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"

namespace farstep::kernels {

void AdamUpdate(const AdamStep& step, const AdamSpans& spans) {
  const ScopedFloatMode mode(Subnormals::kFlush);
  const DtypeKernels& kernels = KernelsFor(spans.weight_dtype);
  if (spans.gradient_dtype == Dtype::kFp32) {
    kernels.adam_update_from_fp32(step, spans);
  } else {
    assert(spans.gradient_dtype == spans.weight_dtype);
    kernels.adam_update(step, spans);
  }
}

void AdamWeights(const AdamStep& step, const AdamSpans& spans) {
  const ScopedFloatMode mode(Subnormals::kFlush);
  const DtypeKernels& kernels = KernelsFor(spans.weight_dtype);
  const bool wide = spans.gradient_dtype == Dtype::kFp32;
  assert(wide || spans.gradient_dtype == spans.weight_dtype);
  (wide ? kernels.adam_weights_from_fp32 : kernels.adam_weights)(step, spans);
}

double SumOfSquares(const void* values, Dtype dtype, int64_t size) {
  return StreamCopyAndSumSquares(values, dtype, size, nullptr);
}

double StreamCopyAndSumSquares(const void* from, Dtype dtype, int64_t size, void* to) {
  const DtypeKernels& kernels = KernelsFor(dtype);
  {
    const ScopedFloatMode mode(Subnormals::kFlush);
    const double sum = kernels.sum_of_squares_in_fp32(from, size, to);
    // Each flushed square was below 2^-126, so together they are at most 2^-26 of such a sum.
    if (std::isfinite(sum) && sum >= static_cast<double>(size) * 0x1p-100) return sum;
  }
  const ScopedFloatMode mode(Subnormals::kKeep);
  return kernels.sum_of_squares_in_fp64(from, size);
}

void Widen(const void* from, Dtype dtype, int64_t size, float* to) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  KernelsFor(dtype).widen(from, size, to);
}

void Accumulate(const void* from, Dtype dtype, int64_t size, float* sum) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  KernelsFor(dtype).accumulate(from, size, sum);
}

void Narrow(const float* from, int64_t size, Dtype dtype, void* to) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  KernelsFor(dtype).narrow(from, size, to);
}

void AdoptEdits(const void* weight, Dtype dtype, int64_t size, float* master) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  KernelsFor(dtype).adopt_edits(weight, size, master);
}

uint64_t Checksum(const void* bytes, int64_t size, int64_t offset) {
  return ChosenTarget().kernels->checksum(bytes, size, offset);
}

uint64_t StreamCopyAndChecksum(const void* from, int64_t size, void* to) {
  return ChosenTarget().kernels->stream_copy_and_checksum(from, size, to);
}

void StreamCopy(const void* from, int64_t size, void* to) {
  ChosenTarget().kernels->stream_copy(from, size, to);
}

std::vector<std::string_view> AvailableInstructionSets() {
  std::vector<std::string_view> names;
  for (const Target& target : DetectTargets()) names.push_back(target.name);
  return names;
}

std::string_view InstructionSet() { return ChosenTarget().name; }

bool ForceInstructionSet(std::string_view name) {
  for (const Target& target : DetectTargets()) {
    if (target.name == name) {
      ChosenTarget() = target;
      return true;
    }
  }
  return false;
}

}  // namespace farstep::kernels
