// Highway includes this file again for each instruction set, in a namespace of its own.

#include "kernels/cpu/targets.h"

#include <cstdint>
#include <vector>

// clang-format off
#include "kernels/cpu/highway_config.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/targets.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
// clang-format on

#include "kernels/cpu/adam-inl.h"
#include "kernels/cpu/adam_weights-inl.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/copy-inl.h"
#include "kernels/cpu/delta-inl.h"
#include "kernels/cpu/quantize-inl.h"
#include "kernels/cpu/reduce-inl.h"
#include "kernels/cpu/vectors-inl.h"

namespace farstep::kernels::HWY_NAMESPACE {

template <class Format>
constexpr DtypeKernels kDtypeKernels = {
    .adam_update = AdamUpdate<Format, Format>,
    .adam_update_from_fp32 = AdamUpdate<Fp32, Format>,
    .adam_weights = AdamWeights<Format, Format>,
    .adam_weights_from_fp32 = AdamWeights<Fp32, Format>,
    .sum_of_squares_in_fp32 = SumOfSquaresInFp32<Format>,
    .sum_of_squares_in_fp64 = SumOfSquaresInFp64<Format>,
    .widen = Widen<Format>,
    .accumulate = Accumulate<Format>,
    .narrow = Narrow<Format>,
    .adopt_edits = AdoptEdits<Format>,
    .quantize_groups = QuantizeGroups<Format>,
    .dequantize_groups = DequantizeGroups<Format>,
};

constexpr TargetKernels kKernels = {
    .bf16 = kDtypeKernels<Bf16>,
    .fp16 = kDtypeKernels<Fp16>,
    .fp32 = kDtypeKernels<Fp32>,
    .checksum = Checksum,
    .stream_copy_and_checksum = StreamCopyAndChecksum,
    .stream_copy = StreamCopy,
    .encode_block = EncodeBlock,
    .check_block = CheckBlock,
    .apply_block = ApplyBlock,
};

}  // namespace farstep::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace farstep::kernels {

// Highway's own dispatch is not used: its choice is one variable for the whole process, so forcing
// an instruction set would also force it on every other library that uses Highway.
std::vector<Target> DetectTargets() {
#if HWY_ARCH_ARM_A64
  return {{"neon", &HWY_STATIC_DISPATCH(kKernels)}};
#else
  const int64_t supported = hwy::SupportedTargets();
  std::vector<Target> targets;
  if ((supported & HWY_AVX3) != 0) targets.push_back({"avx512", &N_AVX3::kKernels});
  if ((supported & HWY_AVX2) != 0) targets.push_back({"avx2", &N_AVX2::kKernels});
  if ((supported & HWY_SSE4) != 0) targets.push_back({"sse4", &N_SSE4::kKernels});
  targets.push_back({"scalar", &N_SCALAR::kKernels});
  return targets;
#endif
}

Target& ChosenTarget() {
  static Target chosen = DetectTargets().front();
  return chosen;
}

}  // namespace farstep::kernels
#endif  // HWY_ONCE
