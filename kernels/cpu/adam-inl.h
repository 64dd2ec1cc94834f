// The one-pass Adam and AdamW update.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_ADAM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_ADAM_INL_H_
#undef FARSTEP_KERNELS_CPU_ADAM_INL_H_
#else
#define FARSTEP_KERNELS_CPU_ADAM_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

// Each is computed in double and rounded once.
struct AdamConstants {
  float prescale;  // A power of two, and 1 unless `scale` alone would underflow.
  float scale;
  float coupled_decay;
  float master_factor;
  // torch.lerp starts from the nearer end, so that beta1 = 0 gives exactly the gradient.
  bool lerp_from_gradient;
  float lerp_weight;
  float beta2;
  float one_minus_beta2;
  float inverse_sqrt_correction2;
  float eps;
  float step_size;

  bool usual() const { return prescale == 1 && coupled_decay == 0 && !lerp_from_gradient; }
};

inline AdamConstants DeriveConstants(const AdamStep& step) {
  const double correction1 = 1 - std::pow(step.beta1, static_cast<double>(step.step));
  const double correction2 = 1 - std::pow(step.beta2, static_cast<double>(step.step));
  // Clipping gradients near fp32's maximum takes a scale below its minimum.
  const double prescale = std::abs(step.grad_scale) < 0x1p-100 ? 0x1p-64 : 1;
  const bool lerp_from_gradient = step.beta1 <= 0.5;
  return {
      .prescale = static_cast<float>(prescale),
      .scale = static_cast<float>(step.grad_scale / prescale),
      .coupled_decay = static_cast<float>(step.decoupled ? 0 : step.weight_decay),
      .master_factor = static_cast<float>(step.decoupled ? 1 - step.lr * step.weight_decay : 1),
      .lerp_from_gradient = lerp_from_gradient,
      .lerp_weight = static_cast<float>(lerp_from_gradient ? -step.beta1 : 1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .one_minus_beta2 = static_cast<float>(1 - step.beta2),
      .inverse_sqrt_correction2 = static_cast<float>(1 / std::sqrt(correction2)),
      .eps = static_cast<float>(step.eps),
      .step_size = static_cast<float>(step.lr / correction1),
  };
}

// One step of the master `w` and the moments `m` and `v`. `kUsual` changes no bit. It spares AVX2
// the registers and branches that would keep it from the speed of memory.
template <bool kUsual>
HWY_INLINE void Advance(const AdamConstants& c, Floats gradient, Floats& w, Floats& m, Floats& v) {
  Floats g = kUsual ? gradient : hn::Mul(gradient, hn::Set(kF32, c.prescale));
  g = hn::Mul(g, hn::Set(kF32, c.scale));
  // Multiplying by zero instead would turn an infinite master (a mask) into NaN.
  if (!kUsual && c.coupled_decay != 0) g = hn::MulAdd(hn::Set(kF32, c.coupled_decay), w, g);

  const Floats start = !kUsual && c.lerp_from_gradient ? g : m;
  m = hn::MulAdd(hn::Set(kF32, c.lerp_weight), hn::Sub(g, m), start);
  v = hn::MulAdd(hn::Mul(hn::Set(kF32, c.one_minus_beta2), g), g,
                 hn::Mul(hn::Set(kF32, c.beta2), v));
  const Floats denominator =
      hn::MulAdd(hn::Sqrt(v), hn::Set(kF32, c.inverse_sqrt_correction2), hn::Set(kF32, c.eps));
  w = hn::NegMulAdd(hn::Set(kF32, c.step_size), hn::Div(m, denominator),
                    hn::Mul(hn::Set(kF32, c.master_factor), w));
}

// Updates `kVectors` vectors from element `first`, each of `count` lanes. All loads come before any
// store: a load waits for an earlier store whose address matches modulo 4 KiB, which halves the
// speed of a vector-at-a-time loop when the spans happen to lie that way.
template <class GradientFormat, bool kUsual, int kVectors, class Count>
HWY_INLINE void AdamVectors(const AdamConstants& constants, const AdamSpans& spans, int64_t first,
                            Count count) {
  const auto* gradient = static_cast<const typename GradientFormat::Element*>(spans.gradient);
  Floats w[kVectors];
  Floats m[kVectors];
  Floats v[kVectors];
#pragma GCC unroll 4
  for (int k = 0; k < kVectors; ++k) {
    const int64_t i = first + k * kLanes;
    w[k] = Load<Fp32>(spans.master + i, count);
    m[k] = Load<Fp32>(spans.exp_avg + i, count);
    v[k] = Load<Fp32>(spans.exp_avg_sq + i, count);
    Advance<kUsual>(constants, Load<GradientFormat>(gradient + i, count), w[k], m[k], v[k]);
  }
  // Streaming stores would only evict lines that the loads have just brought in.
#pragma GCC unroll 4
  for (int k = 0; k < kVectors; ++k) {
    const int64_t i = first + k * kLanes;
    Store<Fp32>(w[k], spans.master + i, count);
    Store<Fp32>(m[k], spans.exp_avg + i, count);
    Store<Fp32>(v[k], spans.exp_avg_sq + i, count);
  }
}

// The arguments are copies, so that the compiler knows that no store changes them.
template <class GradientFormat, class WeightFormat, bool kUsual>
HWY_FLATTEN void AdamLoop(const AdamConstants constants, const AdamSpans spans) {
  // AVX2 has too few registers for more.
  constexpr int kUnroll = HWY_TARGET == HWY_AVX2 ? 2 : 4;
  constexpr int64_t kBlock = kUnroll * kLanes;
  constexpr int64_t kFloatsPerLine = 16;
  // In elements: what measured best with AVX-512 on Zen 4, and with AVX2 on Zen 3.
  constexpr int64_t kPrefetchDistance = HWY_TARGET == HWY_AVX3 ? 64 : 128;
  const auto* gradient = static_cast<const typename GradientFormat::Element*>(spans.gradient);
  auto* weight = static_cast<typename WeightFormat::Element*>(spans.weight);
  // Weights are rounded from masters this far back, which are still in the cache. Rounding that
  // waited for the square root and the division would fill the scheduler, and stall the loads.
  constexpr int64_t kLag = 64;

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
    AdamVectors<GradientFormat, kUsual, kUnroll>(constants, spans, i, Whole{});
    if (i < kLag || weight == nullptr) continue;
#pragma GCC unroll 4
    for (int64_t k = 0; k < kBlock; k += 2 * kLanes) {
      NarrowTwo<WeightFormat>(spans.master + i - kLag + k, weight + i - kLag + k);
    }
  }
  ForEachVector(i, spans.size, [&](int64_t first, auto count) HWY_ATTR {
    AdamVectors<GradientFormat, kUsual, 1>(constants, spans, first, count);
  });
  if (weight == nullptr) return;
  ForEachVector(
      std::max<int64_t>(i - kLag, 0), spans.size, [&](int64_t first, auto count) HWY_ATTR {
        Store<WeightFormat>(Load<Fp32>(spans.master + first, count), weight + first, count);
      });
}

template <class GradientFormat, class WeightFormat>
void AdamUpdate(const AdamStep& step, AdamSpans spans) {
  const AdamConstants constants = DeriveConstants(step);
  if (constants.usual()) {
    AdamLoop<GradientFormat, WeightFormat, true>(constants, spans);
  } else {
    AdamLoop<GradientFormat, WeightFormat, false>(constants, spans);
  }
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_ADAM_INL_H_
