// The kernels that reduce a span to one number.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_REDUCE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_REDUCE_INL_H_
#undef FARSTEP_KERNELS_CPU_REDUCE_INL_H_
#else
#define FARSTEP_KERNELS_CPU_REDUCE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/checksum.h"
#include "kernels/cpu/copy-inl.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<double> kF64;
using Doubles = hn::Vec<hn::ScalableTag<double>>;

// The lanes of `values` as two vectors of doubles. A scalar leaves the second one zero.
HWY_INLINE void Promote(Floats values, Doubles& lower, Doubles& upper) {
#if HWY_TARGET == HWY_SCALAR
  lower = hn::PromoteTo(kF64, values);
  upper = hn::Zero(kF64);
#else
  const hn::Half<FloatTag> half;
  lower = hn::PromoteTo(kF64, hn::LowerHalf(half, values));
  upper = hn::PromoteTo(kF64, hn::UpperHalf(half, values));
#endif
}

// Neither overflows nor underflows for any finite input.
template <class Format>
HWY_FLATTEN double SumOfSquaresInFp64(const void* values, int64_t size) {
  const auto* elements = static_cast<const typename Format::Element*>(values);
  Doubles total = hn::Zero(kF64);
  ForEachVector(0, size, [&](int64_t i, auto count) HWY_ATTR {
    Doubles lower;
    Doubles upper;
    Promote(Load<Format>(elements + i, count), lower, upper);
    total = hn::Add(total, hn::MulAdd(lower, lower, hn::Mul(upper, upper)));
  });
  return hn::GetLane(hn::SumOfLanes(kF64, total));
}

// Faster, but a square may leave fp32's range. A square is rounded at most kRun + 2 times before it
// reaches a double, which bounds the relative error by 10 * 2^-24 = 6e-7. Unless `copy` is null,
// the values are also streamed there.
template <class Format>
HWY_FLATTEN double SumOfSquaresInFp32(const void* values, int64_t size, void* copy) {
  constexpr int64_t kRun = 8;
  constexpr int64_t kBlock = 2 * kRun * kLanes;
  const auto* elements = static_cast<const typename Format::Element*>(values);
  constexpr int64_t kWidth = sizeof(typename Format::Element);
  const bool fused = copy != nullptr && StartsLine(copy);
  Doubles total = hn::Zero(kF64);
  int64_t i = 0;
  for (; i + kBlock <= size; i += kBlock) {
    if (fused) StreamVectors<kBlock * kWidth>(values, i * kWidth, copy);
    Floats even = hn::Zero(kF32);
    Floats odd = hn::Zero(kF32);
#pragma GCC unroll 8
    for (int64_t j = 0; j < kBlock; j += 2 * kLanes) {
      const Floats first = Format::Load(elements + i + j);
      const Floats second = Format::Load(elements + i + j + kLanes);
      even = hn::MulAdd(first, first, even);
      odd = hn::MulAdd(second, second, odd);
    }
    Doubles lower;
    Doubles upper;
    Promote(hn::Add(even, odd), lower, upper);
    total = hn::Add(total, hn::Add(lower, upper));
  }
  if (copy != nullptr) {
    const int64_t done = fused ? i : 0;
    StreamCopy(elements + done, (size - done) * kWidth,
               static_cast<uint8_t*>(copy) + done * kWidth);
  }
  return hn::GetLane(hn::SumOfLanes(kF64, total)) +
         SumOfSquaresInFp64<Format>(elements + i, size - i);
}

#if HWY_TARGET != HWY_SCALAR

inline constexpr hn::ScalableTag<uint64_t> kU64;
using Words = hn::Vec<hn::ScalableTag<uint64_t>>;

// ChecksumMix of each lane.
HWY_INLINE Words Mix(Words words) {
  const auto halves = hn::BitCast(kU32, words);
  const auto exchanged = hn::Shuffle2301(halves);
  return hn::Add(hn::MulEven(halves, exchanged), hn::BitCast(kU64, exchanged));
}

#endif

// Reads `kParts` parts of the bytes side by side. With `kCopy` it streams them to `copy`, which
// starts a line.
template <int kParts, bool kCopy>
HWY_FLATTEN uint64_t ChecksumLoop(const void* bytes, int64_t size, int64_t offset, void* copy) {
  constexpr int64_t kWordBytes = sizeof(uint64_t);
  const auto* data = static_cast<const uint8_t*>(bytes);
  uint64_t sum = 0;
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr hn::ScalableTag<uint8_t> kU8;
  constexpr int64_t kVectorBytes = hn::MaxLanes(kU8);
  const int64_t part = size / (kParts * kVectorBytes) * kVectorBytes;
  std::array<uint64_t, hn::MaxLanes(kU64)> lanes{};
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    lanes[lane] = (offset / kWordBytes + lane + 1) * kChecksumStride;
  }
  const Words advance = hn::Set(kU64, lanes.size() * kChecksumStride);
  const Words to_next_part = hn::Set(kU64, part / kWordBytes * kChecksumStride);
  Words first_seeds = hn::LoadU(kU64, lanes.data());
  Words sums = hn::Zero(kU64);
  for (; i < part; i += kVectorBytes) {
    Words seeds = first_seeds;
#pragma GCC unroll 4
    for (int k = 0; k < kParts; ++k) {
      const int64_t at = k * part + i;
      // The hardware's own prefetching stops at the end of each 4 KiB page.
      hwy::Prefetch(data + std::min(at + 2048, size - 1));
      if constexpr (kCopy) StreamVectors<kVectorBytes>(data, at, copy);
      const Words words = hn::BitCast(kU64, hn::LoadU(kU8, data + at));
      sums = hn::Add(sums, Mix(hn::Xor(words, Mix(seeds))));
      seeds = hn::Add(seeds, to_next_part);
    }
    first_seeds = hn::Add(first_seeds, advance);
  }
  i = kParts * part;
  // GCC's AVX-512 SumOfLanes adds as signed, which must not wrap.
  hn::StoreU(sums, kU64, lanes.data());
  for (const uint64_t lane : lanes) sum += lane;
#endif
  if constexpr (kCopy) StreamCopy(data + i, size - i, static_cast<uint8_t*>(copy) + i);
  uint64_t word = 0;
  for (; i + kWordBytes <= size; i += kWordBytes) {
    std::memcpy(&word, data + i, kWordBytes);
    sum += ChecksumTerm(word, (offset + i) / kWordBytes);
  }
  if (i < size) {
    word = 0;
    std::memcpy(&word, data + i, size - i);
    sum += ChecksumTerm(word, (offset + i) / kWordBytes);
  }
  return sum;
}

inline uint64_t Checksum(const void* bytes, int64_t size, int64_t offset) {
  // One stream of reads does not keep a core's share of the memory busy.
  return ChecksumLoop<4, false>(bytes, size, offset, nullptr);
}

inline uint64_t StreamCopyAndChecksum(const void* from, int64_t size, void* to) {
  if (StartsLine(to)) return ChecksumLoop<1, true>(from, size, 0, to);
  StreamCopy(from, size, to);
  return Checksum(from, size, 0);
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_REDUCE_INL_H_
