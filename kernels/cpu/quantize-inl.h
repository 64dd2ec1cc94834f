// The kernels of kernels/cpu/quantize.h, for whole groups.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_QUANTIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_QUANTIZE_INL_H_
#undef FARSTEP_KERNELS_CPU_QUANTIZE_INL_H_
#else
#define FARSTEP_KERNELS_CPU_QUANTIZE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/random_bits-inl.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

inline constexpr hn::Rebind<int8_t, FloatTag> kCodeBytes;
inline constexpr int kHalfGroup = kGroupElements / 2;
static_assert(kHalfGroup % kLanes == 0);

template <class Format>
HWY_INLINE uint32_t GroupPeak(const typename Format::Element* group) {
  auto peak = hn::Zero(kI32);
  for (int i = 0; i < kGroupElements; i += kLanes) {
    peak = hn::Max(peak, hn::BitCast(kI32, hn::Abs(Format::Load(group + i))));
  }
  return hn::GetLane(hn::MaxOfLanes(kI32, peak));
}

// CodeFor of each lane, for an ordinary scale.
HWY_INLINE auto CodesFor(Floats values, Floats scale, uint64_t key, uint32_t counter) {
  const Floats steps = hn::Div(values, scale);
  const auto fixed = hn::ConvertTo(kI32, hn::Mul(steps, hn::Set(kF32, 1 << kFractionBits)));
  const auto noise = hn::ShiftRight<32 - kFractionBits>(RandomLanes(key, counter));
  return hn::ShiftRight<kFractionBits>(hn::Add(fixed, hn::BitCast(kI32, noise)));
}

template <class Format, int kBits>
HWY_INLINE void QuantizeOrdinary(const typename Format::Element* group, float scale, uint64_t key,
                                 uint32_t position, std::byte* to) {
  const auto narrow_scale = static_cast<uint16_t>(FloatBits(scale) >> 16);
  std::memcpy(to, &narrow_scale, kScaleBytes);
  auto* bytes = reinterpret_cast<int8_t*>(to + kScaleBytes);
  const Floats scales = hn::Set(kF32, scale);
  for (int i = 0; i < kHalfGroup; i += kLanes) {
    const int j = i + kHalfGroup;
    const auto lower = CodesFor(Format::Load(group + i), scales, key, position + i);
    const auto upper = CodesFor(Format::Load(group + j), scales, key, position + j);
    if constexpr (kBits == 8) {
      hn::StoreU(hn::DemoteTo(kCodeBytes, lower), kCodeBytes, bytes + i);
      hn::StoreU(hn::DemoteTo(kCodeBytes, upper), kCodeBytes, bytes + j);
    } else {
      const auto both = hn::Or(hn::And(lower, hn::Set(kI32, 15)), hn::ShiftLeft<4>(upper));
      hn::StoreU(hn::DemoteTo(kCodeBytes, both), kCodeBytes, bytes + i);
    }
  }
}

// For the rare group that is not finite, or is near the end of its dtype's range.
template <class Format, int kBits>
HWY_NOINLINE void QuantizeOneByOne(const QuantizeSpec& spec, uint32_t index,
                                   const typename Format::Element* group, std::byte* to) {
  std::array<float, kGroupElements> values{};
  for (int i = 0; i < kGroupElements; i += kLanes) Fp32::Store(Format::Load(group + i), &values[i]);
  std::array<uint16_t, GroupBytes(kBits) / 2> words{};
  QuantizeGroup<kBits>(spec, index, values.data(), words.data());
  std::memcpy(to, words.data(), sizeof(words));
}

template <class Format, int kBits>
HWY_INLINE void QuantizeTo(const QuantizeSpec spec, uint32_t index,
                           const typename Format::Element* from, int64_t groups, std::byte* to) {
  // A scale is a long chain of operations. Those of a strip can run side by side.
  constexpr int64_t kStrip = 32;
  std::array<float, kStrip> scales{};
  for (; groups > 0; groups -= kStrip) {
    const int64_t count = std::min(groups, kStrip);
    for (int64_t i = 0; i < count; ++i) {
      scales[i] = ScaleFor(GroupPeak<Format>(from + i * kGroupElements), spec.dtype, kBits);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (i + kStrip < groups) hwy::Prefetch(from + kStrip * kGroupElements);
      if (HWY_LIKELY(IsOrdinary(scales[i], spec.dtype, kBits))) {
        QuantizeOrdinary<Format, kBits>(from, scales[i], spec.key, spec.Position(index), to);
      } else {
        QuantizeOneByOne<Format, kBits>(spec, index, from, to);
      }
      from += kGroupElements;
      index += kGroupElements;
      to += GroupBytes(kBits);
    }
  }
}

// `index` is that of the first element, in the spec's span.
template <class Format>
void QuantizeGroups(const QuantizeSpec& spec, uint32_t index, const void* from, int64_t groups,
                    std::byte* to) {
  const auto* elements = static_cast<const typename Format::Element*>(from);
  if (spec.bits == 8) return QuantizeTo<Format, 8>(spec, index, elements, groups, to);
  QuantizeTo<Format, 4>(spec, index, elements, groups, to);
}

template <class Format, int kBits>
HWY_INLINE void DequantizeFrom(const std::byte* from, int64_t groups, float largest,
                               typename Format::Element* to) {
  const Floats highest = hn::Set(kF32, largest);
  const Floats lowest = hn::Neg(highest);
  for (; groups > 0; --groups, from += GroupBytes(kBits), to += kGroupElements) {
    uint16_t narrow_scale = 0;
    std::memcpy(&narrow_scale, from, kScaleBytes);
    const Floats scale = hn::Set(kF32, FloatWith(uint32_t{narrow_scale} << 16));
    // Zero, unless the scale is not finite. Min and Max do not keep a NaN on every CPU.
    const Floats nan = hn::Sub(scale, scale);
    const auto* bytes = reinterpret_cast<const int8_t*>(from + kScaleBytes);
    std::array<float, kGroupElements> values;
    const auto decode = [&](auto codes, int at) HWY_ATTR {
      const Floats product = hn::Mul(hn::ConvertTo(kF32, codes), scale);
      Fp32::Store(hn::Add(hn::Min(hn::Max(product, lowest), highest), nan), &values[at]);
    };
    for (int i = 0; i < kGroupElements * kBits / 8; i += kLanes) {
      const auto codes = hn::PromoteTo(kI32, hn::LoadU(kCodeBytes, bytes + i));
      if constexpr (kBits == 8) {
        decode(codes, i);
      } else {
        decode(hn::ShiftRight<28>(hn::ShiftLeft<28>(codes)), i);
        decode(hn::ShiftRight<4>(codes), i + kHalfGroup);
      }
    }
    for (int i = 0; i < kGroupElements; i += 2 * kLanes) NarrowTwo<Format>(&values[i], to + i);
  }
}

// `largest` is the format's largest finite value.
template <class Format>
HWY_FLATTEN void DequantizeGroups(const std::byte* from, int bits, int64_t groups, float largest,
                                  void* to) {
  auto* elements = static_cast<typename Format::Element*>(to);
  if (bits == 8) return DequantizeFrom<Format, 8>(from, groups, largest, elements);
  DequantizeFrom<Format, 4>(from, groups, largest, elements);
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_QUANTIZE_INL_H_
