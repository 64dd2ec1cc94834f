// One block of the coding in kernels/delta.h. Eight weights at a time are packed or spread by a
// byte shuffle that their bits in the bitmap select, so no branch depends on the data.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_DELTA_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_DELTA_INL_H_
#undef FARSTEP_KERNELS_CPU_DELTA_INL_H_
#else
#define FARSTEP_KERNELS_CPU_DELTA_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/delta.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

// Room for a whole vector past a block's last value.
using BlockValues = std::array<uint16_t, kDeltaBlock + 8>;

#if HWY_TARGET == HWY_SCALAR

// The next four do the same as their vector forms below.

inline uint8_t PackChanges(const uint16_t* before, const uint16_t* after, uint16_t*& to) {
  unsigned mask = 0;
  for (int i = 0; i < 8; ++i) {
    *to = after[i] - before[i];
    if (*to == 0) continue;
    mask |= 1U << i;
    ++to;
  }
  return mask;
}

inline void EncodeEight(const uint16_t* values, std::byte* codes, uint16_t*& escapes) {
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) {
    if (static_cast<uint16_t>(values[i] + 8) < 16) {
      word |= (values[i] & 15U) << (4 * i);
    } else {
      *escapes++ = values[i];
    }
  }
  std::memcpy(codes, &word, 4);
}

inline void DecodeEight(const std::byte* codes, const uint16_t*& escapes, uint16_t* values) {
  uint32_t word = 0;
  std::memcpy(&word, codes, 4);
  for (int i = 0; i < 8; ++i, word >>= 4) {
    values[i] = (word & 15) == 0 ? *escapes++ : ((word & 15) ^ 8) - 8;
  }
}

inline void AddChanges(uint8_t mask, const uint16_t*& from, uint16_t* weights) {
  for (int i = 0; i < 8; ++i) {
    if ((mask >> i & 1) != 0) weights[i] += *from++;
  }
}

#else

inline constexpr hn::Full128<uint16_t> kEight;
inline constexpr hn::Full128<uint32_t> kPairs;
using Eight = hn::Vec<hn::Full128<uint16_t> >;

// For each mask, the shuffle that moves its lanes to the front, and the one that moves them back
// and clears the others.
struct Shuffles {
  alignas(16) uint16_t pack[256][8];
  alignas(16) uint16_t spread[256][8];
};

inline constexpr Shuffles kShuffles = [] {
  Shuffles shuffles{};
  for (int mask = 0; mask < 256; ++mask) {
    for (int lane = 0, next = 0; lane < 8; ++lane) {
      shuffles.spread[mask][lane] = 0x8080;
      if ((mask >> lane & 1) == 0) continue;
      shuffles.pack[mask][next] = 0x0202 * lane + 0x0100;
      shuffles.spread[mask][lane] = 0x0202 * next++ + 0x0100;
    }
  }
  return shuffles;
}();

HWY_INLINE uint8_t BitsOf(hn::Mask<hn::Full128<uint16_t> > mask) {
  std::array<uint8_t, 8> bits;
  hn::StoreMaskBits(kEight, mask, bits.data());
  return bits[0];
}

HWY_INLINE void Pack(Eight values, uint8_t mask, uint16_t*& to) {
  hn::StoreU(hn::TableLookupBytes(values, hn::Load(kEight, kShuffles.pack[mask])), kEight, to);
  to += __builtin_popcount(mask);
}

HWY_INLINE Eight Spread(uint8_t mask, const uint16_t*& from) {
  const Eight values = hn::LoadU(kEight, from);
  from += __builtin_popcount(mask);
  return hn::TableLookupBytesOr0(values, hn::Load(kEight, kShuffles.spread[mask]));
}

// Appends the differences that are not zero, and returns their bits.
HWY_INLINE uint8_t PackChanges(const uint16_t* before, const uint16_t* after, uint16_t*& to) {
  const Eight differences = hn::Sub(hn::LoadU(kEight, after), hn::LoadU(kEight, before));
  const uint8_t mask = ~BitsOf(hn::Eq(differences, hn::Zero(kEight)));
  Pack(differences, mask, to);
  return mask;
}

HWY_INLINE void EncodeEight(const uint16_t* values, std::byte* codes, uint16_t*& escapes) {
  const Eight whole = hn::LoadU(kEight, values);
  const auto fits = hn::Eq(hn::ShiftRight<4>(hn::Add(whole, hn::Set(kEight, 8))), hn::Zero(kEight));
  Pack(whole, ~BitsOf(fits), escapes);
  const auto pairs =
      hn::BitCast(kPairs, hn::IfThenElseZero(fits, hn::And(whole, hn::Set(kEight, 15))));
  const auto joined = hn::And(hn::Or(pairs, hn::ShiftRight<12>(pairs)), hn::Set(kPairs, 255));
  hn::StoreU(hn::U8FromU32(joined), hn::Full32<uint8_t>(), reinterpret_cast<uint8_t*>(codes));
}

HWY_INLINE void DecodeEight(const std::byte* codes, const uint16_t*& escapes, uint16_t* values) {
  const auto pairs = hn::PromoteTo(
      kPairs, hn::LoadU(hn::Full32<uint8_t>(), reinterpret_cast<const uint8_t*>(codes)));
  const auto apart = hn::BitCast(hn::Full128<int16_t>(), hn::Or(pairs, hn::ShiftLeft<12>(pairs)));
  const Eight small = hn::BitCast(kEight, hn::ShiftRight<12>(hn::ShiftLeft<12>(apart)));
  const Eight large = Spread(BitsOf(hn::Eq(small, hn::Zero(kEight))), escapes);
  hn::StoreU(hn::Or(small, large), kEight, values);
}

HWY_INLINE void AddChanges(uint8_t mask, const uint16_t*& from, uint16_t* weights) {
  hn::StoreU(hn::Add(hn::LoadU(kEight, weights), Spread(mask, from)), kEight, weights);
}

#endif

inline int64_t EncodeBlock(const uint16_t* before, const uint16_t* after, std::byte* block,
                           const float* upcoming) {
  BlockValues changes;
  uint16_t* change = changes.data();
#pragma GCC unroll 2
  for (size_t line = 0; line < kDeltaBlock / 16; ++line) {
    if (upcoming != nullptr) hwy::Prefetch(upcoming + 16 * line);
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      const size_t i = 2 * line + half;
      block[DeltaHeader::kBitmap + i] =
          std::byte{PackChanges(before + 8 * i, after + 8 * i, change)};
    }
  }
  DeltaHeader header{.changed = static_cast<uint16_t>(change - changes.data())};
  std::fill_n(change, 8, 1);

  BlockValues escapes;
  uint16_t* escape = escapes.data();
  for (int64_t i = 0; i < header.changed; i += 8) {
    EncodeEight(&changes[i], block + DeltaHeader::kCodes + i / 2, escape);
  }
  header.escapes = escape - escapes.data();
  *escape = 0;
  std::memcpy(block + header.EscapesAt(), escapes.data(), (header.escapes + size_t{1}) / 2 * 4);
  std::memcpy(block, &header, sizeof(header));
  return header.Bytes();
}

// Whether the counts are those of the bitmap and the codes. The block changes something.
inline bool CheckBlock(DeltaHeader header, const std::byte* block) {
  int changed = 0;
  for (uint32_t at = DeltaHeader::kBitmap; at < DeltaHeader::kCodes; at += 8) {
    uint64_t bits = 0;
    std::memcpy(&bits, block + at, 8);
    changed += __builtin_popcountll(bits);
  }
  int escapes = 0;
  for (uint32_t at = DeltaHeader::kCodes; at < header.EscapesAt(); at += 4) {
    uint32_t codes = 0;
    std::memcpy(&codes, block + at, 4);
    escapes += __builtin_popcount(EscapesIn(codes));
  }
  return changed == header.changed && escapes == header.escapes;
}

// The block has been checked, and changes something.
inline void ApplyBlock(DeltaHeader header, const std::byte* block, uint16_t* weights) {
  BlockValues escapes;
  std::memcpy(escapes.data(), block + header.EscapesAt(), size_t{2} * header.escapes);
  const uint16_t* escape = escapes.data();
  BlockValues changes;
  for (int64_t i = 0; i < header.changed; i += 8) {
    DecodeEight(block + DeltaHeader::kCodes + i / 2, escape, &changes[i]);
  }
  const uint16_t* change = changes.data();
#pragma GCC unroll 4
  for (int64_t i = 0; i < kDeltaBlock / 8; ++i) {
    AddChanges(static_cast<uint8_t>(block[DeltaHeader::kBitmap + i]), change, weights + 8 * i);
  }
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_DELTA_INL_H_
