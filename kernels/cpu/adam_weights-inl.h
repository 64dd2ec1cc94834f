// The weights of an Adam or AdamW update, without its stores to the state.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_ADAM_WEIGHTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_ADAM_WEIGHTS_INL_H_
#undef FARSTEP_KERNELS_CPU_ADAM_WEIGHTS_INL_H_
#else
#define FARSTEP_KERNELS_CPU_ADAM_WEIGHTS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/adam-inl.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

template <class GradientFormat, bool kUsual, class Count>
HWY_INLINE Floats NextMasters(const AdamConstants& constants, const AdamSpans& spans, int64_t i,
                              Count count) {
  const auto* gradient = static_cast<const typename GradientFormat::Element*>(spans.gradient);
  Floats w = Load<Fp32>(spans.master + i, count);
  Floats m = Load<Fp32>(spans.exp_avg + i, count);
  Floats v = Load<Fp32>(spans.exp_avg_sq + i, count);
  Advance<kUsual>(constants, Load<GradientFormat>(gradient + i, count), w, m, v);
  return w;
}

// With `stream`, `to` begins a cache line, and is not read into the cache.
template <class Format, int64_t kCount>
HWY_INLINE void NarrowLines(const float* from, typename Format::Element* to, bool stream) {
  constexpr hn::ScalableTag<uint8_t> kU8;
  alignas(64) std::array<typename Format::Element, kCount> lines;
  typename Format::Element* narrowed = stream ? lines.data() : to;
#pragma GCC unroll 4
  for (int64_t k = 0; k < kCount; k += 2 * kLanes) NarrowTwo<Format>(from + k, narrowed + k);
  if (!stream) return;
#pragma GCC unroll 4
  for (size_t k = 0; k < sizeof(lines); k += hn::MaxLanes(kU8)) {
    hn::Stream(hn::Load(kU8, reinterpret_cast<const uint8_t*>(lines.data()) + k), kU8,
               reinterpret_cast<uint8_t*>(to) + k);
  }
}

// The arguments are copies, as in AdamLoop.
template <class GradientFormat, class WeightFormat, bool kUsual>
HWY_FLATTEN void AdamWeightsLoop(const AdamConstants constants, const AdamSpans spans) {
  constexpr int64_t kBlock = 64;
  constexpr int64_t kFloatsPerLine = 16;
  constexpr int64_t kPrefetchDistance = 128;
  const auto* gradient = static_cast<const typename GradientFormat::Element*>(spans.gradient);
  auto* weight = static_cast<typename WeightFormat::Element*>(spans.weight);
  const bool stream = spans.size * int64_t{sizeof(*weight)} >= kLeastStreamBytes &&
                      reinterpret_cast<uintptr_t>(weight) % 64 == 0;
  // Each block is rounded during the next, for the reason that AdamLoop gives.
  alignas(64) std::array<float, 2 * kBlock> masters;
  const auto narrow = [&](int64_t first) HWY_ATTR {
    NarrowLines<WeightFormat, kBlock>(&masters[first & kBlock], weight + first, stream);
  };

  int64_t i = 0;
  for (; i + kBlock <= spans.size; i += kBlock) {
    const int64_t ahead = std::min(i + kPrefetchDistance, spans.size - kBlock);
#pragma GCC unroll 4
    for (int64_t line = 0; line < kBlock; line += kFloatsPerLine) {
      hwy::Prefetch(gradient + ahead + line);
      hwy::Prefetch(spans.master + ahead + line);
      hwy::Prefetch(spans.exp_avg + ahead + line);
      hwy::Prefetch(spans.exp_avg_sq + ahead + line);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < kBlock; k += kLanes) {
      Fp32::Store(NextMasters<GradientFormat, kUsual>(constants, spans, i + k, Whole{}),
                  &masters[(i & kBlock) + k]);
    }
    if (i > 0) narrow(i - kBlock);
  }
  if (i > 0) narrow(i - kBlock);
  ForEachVector(i, spans.size, [&](int64_t first, auto count) HWY_ATTR {
    Store<WeightFormat>(NextMasters<GradientFormat, kUsual>(constants, spans, first, count),
                        weight + first, count);
  });
  if (stream) hwy::FlushStream();
}

template <class GradientFormat, class WeightFormat>
void AdamWeights(const AdamStep& step, AdamSpans spans) {
  const AdamConstants constants = DeriveConstants(step);
  if (constants.usual()) {
    AdamWeightsLoop<GradientFormat, WeightFormat, true>(constants, spans);
  } else {
    AdamWeightsLoop<GradientFormat, WeightFormat, false>(constants, spans);
  }
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_ADAM_WEIGHTS_INL_H_
