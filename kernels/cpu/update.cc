// The functions of update.h and moments.h. Highway includes this file again for each instruction
// set.

#include "kernels/cpu/update.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/moments.h"
#include "kernels/cpu/targets.h"

// clang-format off
#include "kernels/cpu/highway_config.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/update.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
// clang-format on

#include "kernels/cpu/update-inl.h"

#if HWY_ONCE
namespace farstep::kernels {
namespace {

struct RuleKernels {
  decltype(&HWY_STATIC_DISPATCH(UpdateByRule)) update;
  decltype(&HWY_STATIC_DISPATCH(DecodeInt8)) decode_int8;
  decltype(&HWY_STATIC_DISPATCH(EncodeInt8)) encode_int8;
  decltype(&HWY_STATIC_DISPATCH(AverageAlone)) average;
};

RuleKernels ChosenRuleKernels() {
#if HWY_ARCH_ARM_A64
  return {HWY_STATIC_DISPATCH(UpdateByRule), HWY_STATIC_DISPATCH(DecodeInt8),
          HWY_STATIC_DISPATCH(EncodeInt8), HWY_STATIC_DISPATCH(AverageAlone)};
#else
  const std::string_view name = InstructionSet();
  if (name == "avx512")
    return {N_AVX3::UpdateByRule, N_AVX3::DecodeInt8, N_AVX3::EncodeInt8, N_AVX3::AverageAlone};
  if (name == "avx2")
    return {N_AVX2::UpdateByRule, N_AVX2::DecodeInt8, N_AVX2::EncodeInt8, N_AVX2::AverageAlone};
  if (name == "sse4")
    return {N_SSE4::UpdateByRule, N_SSE4::DecodeInt8, N_SSE4::EncodeInt8, N_SSE4::AverageAlone};
  return {N_SCALAR::UpdateByRule, N_SCALAR::DecodeInt8, N_SCALAR::EncodeInt8,
          N_SCALAR::AverageAlone};
#endif
}

void RunRule(const RuleStep& step, const RuleSpans& spans, bool store) {
  assert(spans.gradient_dtype == spans.weight_dtype || spans.gradient_dtype == Dtype::kFp32);
  assert(MomentCount(step.rule) == 0 || spans.first % MomentAlignment(spans.format) == 0);
  const ScopedFloatMode mode(Subnormals::kFlush);
  ChosenRuleKernels().update(step, spans, KernelsFor(spans.weight_dtype), store);
}

AdamSpans AsAdamSpans(const RuleSpans& spans) {
  return {.size = spans.size,
          .gradient = spans.gradient,
          .gradient_dtype = spans.gradient_dtype,
          .master = spans.master,
          .exp_avg = static_cast<float*>(spans.moments[0]),
          .exp_avg_sq = static_cast<float*>(spans.moments[1]),
          .weight = spans.weight,
          .weight_dtype = spans.weight_dtype};
}

Dtype DtypeOf(MomentFormat format) {
  return format == MomentFormat::kBf16 ? Dtype::kBf16 : Dtype::kFp32;
}

// The default has loops of its own.
bool IsPlainAdam(const RuleStep& step, const RuleSpans& spans) {
  return step.rule == Rule::kAdam && spans.format == MomentFormat::kFp32;
}

}  // namespace

void Update(const RuleStep& step, const RuleSpans& spans) {
  if (IsPlainAdam(step, spans) && spans.average == nullptr) {
    return AdamUpdate(HWY_STATIC_DISPATCH(AsAdam)(step, step.decoupled), AsAdamSpans(spans));
  }
  RunRule(step, spans, /*store=*/true);
}

void PreviewUpdate(const RuleStep& step, const RuleSpans& spans) {
  if (IsPlainAdam(step, spans)) {
    return AdamWeights(HWY_STATIC_DISPATCH(AsAdam)(step, step.decoupled), AsAdamSpans(spans));
  }
  RunRule(step, spans, /*store=*/false);
}

void UpdateAverage(double decay, const float* master, int64_t size, float* average) {
  const ScopedFloatMode mode(Subnormals::kFlush);
  ChosenRuleKernels().average(decay, master, size, average);
}

void DecodeMoments(const void* stored, MomentFormat format, MomentSign sign, int64_t first,
                   int64_t size, float* to) {
  const auto* bytes = static_cast<const std::byte*>(stored);
  if (format != MomentFormat::kInt8) {
    return Widen(bytes + MomentBytes(format, first), DtypeOf(format), size, to);
  }
  const auto decode = ChosenRuleKernels().decode_int8;
  std::array<float, kInt8Block> block;
  for (int64_t done = 0; done < size;) {
    const int64_t skipped = (first + done) % kInt8Block;
    const int64_t length = std::min(kInt8Block - skipped, size - done);
    decode(bytes + MomentBytes(format, first + done - skipped), sign, block.data());
    std::copy_n(block.data() + skipped, length, to + done);
    done += length;
  }
}

void EncodeMoments(const float* from, int64_t size, MomentFormat format, MomentSign sign,
                   void* to) {
  if (format != MomentFormat::kInt8) return Narrow(from, size, DtypeOf(format), to);
  const auto encode = ChosenRuleKernels().encode_int8;
  for (int64_t at = 0; at < size; at += kInt8Block) {
    std::array<float, kInt8Block> block{};
    std::copy_n(from + at, std::min(kInt8Block, size - at), block.data());
    if (sign == MomentSign::kUnsigned) {
      for (float& value : block) value = std::abs(value);
    }
    encode(block.data(), sign, static_cast<std::byte*>(to) + MomentBytes(format, at));
  }
}

}  // namespace farstep::kernels
#endif  // HWY_ONCE
