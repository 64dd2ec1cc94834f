#include "bench/rules_roof.h"

#include <cstdint>

#include "kernels/cpu/update.h"

// clang-format off
#include "kernels/cpu/highway_config.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/rules_roof.cc"
#include "hwy/foreach_target.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farstep::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kLine = 64;
constexpr int64_t kStride = 32;

// Rewrites the kBytes that the elements [i, i + kStride) take in an array.
template <int64_t kBytes>
HWY_INLINE void Rewrite(void* array, int64_t i, int64_t ahead) {
  constexpr hn::ScalableTag<uint32_t> kU32;
  const auto line_of = [&](int64_t element) {
    return static_cast<uint32_t*>(array) + element / kStride * kBytes / kLine * (kLine / 4);
  };
  uint32_t* words = line_of(i);
  // An int8 array fills a line only every other stride or so.
  const int64_t count = kBytes % kLine == 0 ? kBytes / 4 : line_of(i + kStride) - words;
#pragma GCC unroll 2
  for (int64_t line = 0; line < count; line += kLine / 4) {
    if (ahead > 0) hwy::Prefetch(line_of(i + ahead) + line);
#pragma GCC unroll 4
    for (int64_t j = line; j < line + kLine / 4; j += hn::MaxLanes(kU32)) {
      // The lowest bit, so that the values stay ordinary.
      hn::Store(hn::Xor(hn::Load(kU32, words + j), hn::Set(kU32, 1)), kU32, words + j);
    }
  }
}

template <int64_t kMomentBytes>
void MoveAll(int moments, const kernels::RuleSpans spans, int64_t distance) {
  for (int64_t i = 0; i < spans.size; i += kStride) {
    const int64_t ahead = i + distance < spans.size ? distance : 0;
    Rewrite<2 * kStride>(spans.weight, i, ahead);
    Rewrite<4 * kStride>(spans.master, i, ahead);
    for (int k = 0; k < moments; ++k) Rewrite<kMomentBytes>(spans.moments[k], i, ahead);
    if (spans.average != nullptr) Rewrite<4 * kStride>(spans.average, i, ahead);
  }
}

void MoveRule(int moments, const kernels::RuleSpans& spans, int64_t ahead) {
  if (spans.format == kernels::MomentFormat::kFp32)
    return MoveAll<4 * kStride>(moments, spans, ahead);
  if (spans.format == kernels::MomentFormat::kBf16)
    return MoveAll<2 * kStride>(moments, spans, ahead);
  MoveAll<kStride * kernels::kInt8BlockBytes / kernels::kInt8Block>(moments, spans, ahead);
}

}  // namespace farstep::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farstep::bench {

HWY_EXPORT(MoveRule);

void MoveLikeRule(kernels::Rule rule, const kernels::RuleSpans& spans, int64_t ahead) {
  HWY_DYNAMIC_DISPATCH(MoveRule)(MomentCount(rule), spans, ahead);
}

}  // namespace farstep::bench
#endif  // HWY_ONCE
