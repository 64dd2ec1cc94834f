// Rounds moments to bf16 and int8, and reads them back. moments.h describes the formats.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_MOMENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#undef FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#else
#define FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
#endif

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

  // Limited to the largest that lies on every grid, so that no rounding carries into the sign.
  static HWY_INLINE Ints Magnitude(Floats values) {
    return hn::Min(hn::BitCast(kI32, hn::Abs(values)),
                   hn::Set(kI32, kSigned ? 0x7fc00000 : 0x7f800000));
  }

  // The headers of the groups whose first elements are at `values`.
  static HWY_INLINE Uints ChooseHeader(const float* values) {
    const Ints least_normal = hn::Set(kI32, kLeastNormal);
    Ints most = hn::Zero(kI32);
    Uints excess = hn::Set(kU32, 0xffffffff);
#pragma GCC unroll 4
    for (int64_t row = 0; row < kRows; ++row) {
      const Ints magnitude = Magnitude(Fp32::Load(values + row * kInt8Groups));
      most = hn::Max(most, magnitude);
      // Zeros wrap around, and so lose.
      excess = hn::Min(excess, hn::BitCast(kU32, hn::Sub(magnitude, least_normal)));
    }
    const Ints least =
        hn::Max(hn::BitCast(kI32, hn::Add(excess, hn::BitCast(kU32, least_normal))), least_normal);

    Ints extra_shift = hn::Zero(kI32);
    Ints lowest = hn::And(least, hn::Set(kI32, -(1 << kHeaderShift)));
#pragma GCC unroll 8
    for (int shift = kLeastShift; shift < kMostShift; ++shift) {
      const auto too_fine = hn::Gt(hn::Sub(most, lowest), hn::Set(kI32, (kLastCode - 1) << shift));
      extra_shift = hn::IfThenElse(too_fine, hn::Set(kI32, shift + 1 - kLeastShift), extra_shift);
      lowest = hn::IfThenElse(too_fine, hn::And(lowest, hn::Set(kI32, -(2 << shift))), lowest);
    }
    if constexpr (kSigned) {
      constexpr int32_t kSpacing = 1 << kMostShift;
      const Ints top =
          hn::And(hn::Add(most, hn::Set(kI32, kSpacing - 1)), hn::Set(kI32, -kSpacing));
      lowest = hn::Max(lowest, hn::Sub(top, hn::Set(kI32, (kLastCode - 1) * kSpacing)));
    }
    return hn::BitCast(kU32, hn::Or(hn::ShiftRight<kHeaderShift - 3>(lowest), extra_shift));
  }

  // The code in byte kByte of a word that is otherwise zero. It rounds up if `fraction` of 2^32
  // carries.
  template <int kByte>
  static HWY_INLINE Uints Code(const float* from, const Grid& grid, Uints fraction) {
    const Floats values = Fp32::Load(from + kByte * kInt8Groups);
    const Uints noise = fraction >> hn::Sub(hn::Set(kU32, 32), grid.shift);
    const Uints above = hn::Add(hn::BitCast(kU32, Magnitude(values)), hn::Sub(noise, grid.base));
    const Uints code = hn::BitCast(kU32, hn::Max(hn::BitCast(kI32, above), hn::Zero(kI32)));
    const Uints placed = hn::ShiftLeft<8 * kByte>(code >> grid.shift);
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

  // Rounds at random by `key`, where the block is at index `first`, or to nearest without one.
  static HWY_FLATTEN void Encode(const float* from, std::optional<uint64_t> key, uint32_t first,
                                 std::byte* block) {
    auto* headers = reinterpret_cast<uint16_t*>(block);
    auto* codes = reinterpret_cast<uint32_t*>(headers + kInt8Groups);
    for (int64_t group = 0; group < kInt8Groups; group += kLanes) {
      const Uints header = ChooseHeader(from + group);
      hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, header)), kU16, headers + group);
      const Grid grid = GridOf(header);
      for (int64_t at = 0; at < kInt8Block; at += 4 * kInt8Groups) {
        const float* values = from + at + group;
        Uints even = hn::Set(kU32, 0x80000000);
        Uints odd = even;
        Uints even_next = even;
        Uints odd_next = even;
        if (key) {
          // Two elements share one draw.
          even = RandomLanes(*key, first + at + group);
          odd = hn::ShiftLeft<16>(even);
          even_next = RandomLanes(*key, first + at + group + 2 * kInt8Groups);
          odd_next = hn::ShiftLeft<16>(even_next);
        }
        const Uints low = hn::Or(Code<0>(values, grid, even), Code<1>(values, grid, odd));
        hn::StoreU(hn::Or3(low, Code<2>(values, grid, even_next), Code<3>(values, grid, odd_next)),
                   kU32, codes + at / 4 + group);
      }
    }
  }
};

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_MOMENTS_INL_H_
