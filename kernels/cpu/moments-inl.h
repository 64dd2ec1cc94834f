// Rounds moments to bf16 and int8, and reads them back. moments.h describes the formats.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_MOMENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#undef FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#else
#define FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/moments.h"
#include "kernels/cpu/random_bits-inl.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

using Ints = hn::Vec<decltype(kI32)>;
using Uints = hn::Vec<decltype(kU32)>;

// May reach past the array's end, so the address is an integer.
HWY_INLINE void PrefetchAt(const void* start, int64_t bytes) {
  hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(start) + bytes));
}

// bf16 for values that are rounded already.
struct TruncatedBf16 : Bf16 {
  static HWY_INLINE void Store(Floats values, uint16_t* to) {
    const auto upper = hn::ShiftRight<16>(hn::BitCast(kU32, values));
    hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, upper)), kU16, to);
  }
};

// Adds 16 random bits to the half that truncation drops.
HWY_INLINE Floats Dither(Floats values, Uints noise) {
  const Floats sum = hn::BitCast(kF32, hn::Add(hn::BitCast(kU32, values), noise));
  return hn::IfThenElse(hn::Eq(values, values), sum, values);
}

template <MomentSign kSign>
struct Int8 {
  static constexpr bool kSigned = kSign == MomentSign::kSigned;
  static constexpr int32_t kLastCode = kSigned ? 127 : 255;
  static constexpr int kLeastShift = 16;
  // Two bits of fraction. A first moment whose gradient stops soon lies far below its neighbours,
  // and must not take their precision with it.
  static constexpr int kMostShift = kSigned ? 21 : 23;
  // The lowest bit of a magnitude that a header keeps.
  static constexpr int kHeaderShift = 18;
  static constexpr int32_t kLeastNormal = 1 << 23;
  static constexpr int64_t kRows = kInt8Block / kInt8Groups;

  // The formats of a vector of groups. Code c > 0 stands for base + (c << shift).
  struct Grid {
    Uints base;
    Uints shift;
  };

  static HWY_INLINE Grid GridOf(Uints header) {
    const Uints shift = hn::Add(hn::And(header, hn::Set(kU32, 7)), hn::Set(kU32, kLeastShift));
    const Uints lowest = hn::ShiftLeft<kHeaderShift>(hn::ShiftRight<3>(header));
    return {hn::Sub(lowest, hn::Set(kU32, 1) << shift), shift};
  }

  // An unsigned moment has a sign only if it is a NaN.
  static HWY_INLINE Uints Magnitude(Floats values) {
    return hn::BitCast(kU32, kSigned ? hn::Abs(values) : values);
  }

  // To the largest magnitude that lies on every grid, so that no rounding carries past it.
  static HWY_INLINE Ints Limit(Uints magnitude) {
    return hn::BitCast(kI32, hn::Min(magnitude, hn::Set(kU32, kSigned ? 0x7fc00000 : 0x7f800000)));
  }

  // The headers of the groups whose first elements are at `values`.
  static HWY_INLINE Ints ChooseHeader(const float* values) {
    const Uints least_normal = hn::Set(kU32, kLeastNormal);
    Uints highest = hn::Zero(kU32);
    Uints excess = hn::Set(kU32, 0xffffffff);
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; row += 2) {
      const Uints even = Magnitude(Fp32::Load(values + row * kInt8Groups));
      const Uints odd = Magnitude(Fp32::Load(values + (row + 1) * kInt8Groups));
      highest = hn::Max(highest, hn::Max(even, odd));
      // Zeros wrap around, and so lose.
      excess = hn::Min(excess, hn::Min(hn::Sub(even, least_normal), hn::Sub(odd, least_normal)));
    }
    const Ints most = Limit(highest);
    const Ints least = Limit(hn::Max(hn::Add(excess, least_normal), least_normal));

    // A shift that fits implies that all larger ones do, so the tests need not wait for each other.
    Ints extra_shift = hn::Zero(kI32);
    Ints lowest = hn::And(least, hn::Set(kI32, -(1 << kHeaderShift)));
#pragma GCC unroll 8
    for (int shift = kLeastShift; shift < kMostShift; ++shift) {
      const Ints start = hn::And(least, hn::Set(kI32, -(1 << std::max(shift, kHeaderShift))));
      const auto too_fine = hn::Gt(hn::Sub(most, start), hn::Set(kI32, (kLastCode - 1) << shift));
      extra_shift = hn::IfThenElse(too_fine, hn::Set(kI32, shift + 1 - kLeastShift), extra_shift);
      if (shift < kHeaderShift) continue;
      lowest = hn::IfThenElse(too_fine, hn::And(least, hn::Set(kI32, -(2 << shift))), lowest);
    }
    if constexpr (kSigned) {
      constexpr int32_t kSpacing = 1 << kMostShift;
      const Ints top =
          hn::And(hn::Add(most, hn::Set(kI32, kSpacing - 1)), hn::Set(kI32, -kSpacing));
      lowest = hn::Max(lowest, hn::Sub(top, hn::Set(kI32, (kLastCode - 1) * kSpacing)));
    }
    return hn::Or(hn::ShiftRight<kHeaderShift - 3>(lowest), extra_shift);
  }

  // The code in byte kByte of a word that is otherwise zero. `offset` is the noise less the base.
  template <int kByte>
  static HWY_INLINE Uints Code(const float* from, Uints offset, Uints shift) {
    const Floats values = Fp32::Load(from + kByte * kInt8Groups);
    const Ints above = hn::Add(Limit(Magnitude(values)), hn::BitCast(kI32, offset));
    const Uints code = hn::BitCast(kU32, hn::Max(above, hn::Zero(kI32))) >> shift;
    const Uints placed = hn::ShiftLeft<8 * kByte>(code);
    if constexpr (!kSigned) return placed;
    return hn::OrAnd(placed, hn::ShiftRight<24 - 8 * kByte>(hn::BitCast(kU32, values)),
                     hn::Set(kU32, 0x80U << 8 * kByte));
  }

  template <int kByte>
  static HWY_INLINE void DecodeByte(Uints words, const Grid& grid, float* to) {
    const Uints code = hn::And(hn::ShiftRight<8 * kByte>(words), hn::Set(kU32, kLastCode));
    Uints bits =
        hn::IfThenZeroElse(hn::Eq(code, hn::Zero(kU32)), hn::Add(grid.base, code << grid.shift));
    if constexpr (kSigned) {
      bits = hn::OrAnd(bits, hn::ShiftLeft<24 - 8 * kByte>(words), hn::Set(kU32, 0x80000000));
    }
    Fp32::Store(hn::BitCast(kF32, bits), to + kByte * kInt8Groups);
  }

  static HWY_FLATTEN void Decode(const std::byte* block, float* to) {
    const auto* headers = reinterpret_cast<const uint16_t*>(block);
    const auto* codes = reinterpret_cast<const uint32_t*>(headers + kInt8Groups);
    for (int64_t group = 0; group < kInt8Groups; group += kLanes) {
      const Grid grid = GridOf(hn::PromoteTo(kU32, hn::LoadU(kU16, headers + group)));
      for (int64_t at = 0; at < kInt8Block; at += 4 * kInt8Groups) {
        const Uints words = hn::LoadU(kU32, codes + at / 4 + group);
        DecodeByte<0>(words, grid, to + at + group);
        DecodeByte<1>(words, grid, to + at + group);
        DecodeByte<2>(words, grid, to + at + group);
        DecodeByte<3>(words, grid, to + at + group);
      }
    }
  }

  static HWY_FLATTEN void EncodeHeaders(const float* from, std::byte* block) {
    auto* headers = reinterpret_cast<uint16_t*>(block);
    for (int64_t group = 0; group < kInt8Groups; group += kLanes) {
      hn::StoreU(hn::DemoteTo(kU16, ChooseHeader(from + group)), kU16, headers + group);
    }
  }

  // Follows EncodeHeaders. Rounds at random by `key`, where the block is at index `first`, or to
  // nearest without one.
  static HWY_FLATTEN void EncodeCodes(const float* from, std::optional<uint64_t> key,
                                      uint32_t first, std::byte* block) {
    auto* headers = reinterpret_cast<uint16_t*>(block);
    auto* codes = reinterpret_cast<uint32_t*>(headers + kInt8Groups);
    for (int64_t group = 0; group < kInt8Groups; group += kLanes) {
      const Grid grid = GridOf(hn::PromoteTo(kU32, hn::LoadU(kU16, headers + group)));
      const Uints spacing = hn::Set(kU32, 1) << grid.shift;
      const Uints mask = key ? hn::Sub(spacing, hn::Set(kU32, 1)) : hn::Zero(kU32);
      const Uints start = hn::Sub(key ? hn::Zero(kU32) : hn::ShiftRight<1>(spacing), grid.base);
      const auto offset = [&](Uints bits) HWY_ATTR { return hn::Add(start, hn::And(bits, mask)); };
      for (int64_t at = 0; at < kInt8Block; at += 4 * kInt8Groups) {
        const float* values = from + at + group;
        // Four elements share a draw. Each one's noise is uniform, and leads with a byte of its
        // own.
        const Uints bits = RandomLanes(key.value_or(0), first + at + group);
        const Uints word =
            hn::Or3(hn::Or(Code<0>(values, offset(bits), grid.shift),
                           Code<1>(values, offset(hn::RotateRight<8>(bits)), grid.shift)),
                    Code<2>(values, offset(hn::RotateRight<16>(bits)), grid.shift),
                    Code<3>(values, offset(hn::RotateRight<24>(bits)), grid.shift));
        hn::StoreU(word, kU32, codes + at / 4 + group);
      }
    }
  }
};

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
