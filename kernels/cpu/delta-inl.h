// One block of the coding in kernels/delta.h. Eight weights at a time are packed or spread by a
// byte shuffle that their bits in the bitmap select, so no branch depends on the data. Sparse
// blocks are made here too, but need no vectors to be checked or applied, which delta.cc does.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_DELTA_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_DELTA_INL_H_
#undef FARSTEP_KERNELS_CPU_DELTA_INL_H_
#else
#define FARSTEP_KERNELS_CPU_DELTA_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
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
using Bitmap = std::array<uint64_t, kDeltaBlock / 64>;

#if HWY_TARGET == HWY_SCALAR

// Each 16 bits that differ get their top bit set, and a product gathers those four.
inline uint64_t ChangedOfFour(const uint16_t* before, const uint16_t* after) {
  constexpr uint64_t kLow = 0x7fff'7fff'7fff'7fff;
  uint64_t old_bits = 0;
  uint64_t new_bits = 0;
  std::memcpy(&old_bits, before, 8);
  std::memcpy(&new_bits, after, 8);
  const uint64_t differing = old_bits ^ new_bits;
  return ((((differing & kLow) + kLow) | differing) & ~kLow) * 0x0000'2000'4000'8001 >> 60;
}

// The next seven do the same as their vector forms below.

inline uint64_t ChangedBits(const uint16_t* before, const uint16_t* after) {
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += 4) bits |= ChangedOfFour(before + i, after + i) << i;
  return bits;
}

inline uint8_t ChangedOfEight(const uint16_t* before, const uint16_t* after) {
  return ChangedOfFour(before, after) | ChangedOfFour(before + 4, after + 4) << 4;
}

inline void PackChanges(const uint16_t* before, const uint16_t* after, uint8_t mask,
                        uint16_t*& to) {
  for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
    const int i = __builtin_ctz(rest);
    *to++ = after[i] - before[i];
  }
}

inline void EncodeEntries(const uint16_t* values, uint16_t* entries, uint16_t*& escapes) {
  for (int i = 0; i < 8; ++i) {
    entries[i] <<= 4;
    if (static_cast<uint16_t>(values[i] + 8) < 16) {
      entries[i] |= values[i] & 15U;
    } else {
      *escapes++ = values[i];
    }
  }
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
    values[i] = (word & 15) == 0 ? *escapes++ : DifferenceOf(word & 15);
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

// Which of 64 weights have changed.
HWY_INLINE uint64_t ChangedBits(const uint16_t* before, const uint16_t* after) {
  const hn::CappedTag<uint16_t, 32> tag;
  const auto equal = [&](size_t i) HWY_ATTR {
    return hn::Eq(hn::LoadU(tag, before + i), hn::LoadU(tag, after + i));
  };
  uint64_t same = 0;
  // The bits of bytes are the cheapest to get. AVX-512 could join two 32-bit masks instead, but
  // that gives wrong bits in a build by GCC 12 with -O1 and ThreadSanitizer.
  const hn::Repartition<uint8_t, decltype(tag)> bytes;
#pragma GCC unroll 4
  for (size_t i = 0; i < 64; i += hn::MaxLanes(bytes)) {
    const auto low = hn::BitCast(bytes, hn::VecFromMask(tag, equal(i)));
    const auto high = hn::BitCast(bytes, hn::VecFromMask(tag, equal(i + hn::MaxLanes(tag))));
    uint64_t bits = 0;
    hn::StoreMaskBits(bytes, hn::MaskFromVec(hn::ConcatEven(bytes, high, low)),
                      reinterpret_cast<uint8_t*>(&bits));
    same |= bits << i;
  }
  return ~same;
}

HWY_INLINE uint8_t ChangedOfEight(const uint16_t* before, const uint16_t* after) {
  const Eight differences = hn::Sub(hn::LoadU(kEight, after), hn::LoadU(kEight, before));
  return ~BitsOf(hn::Eq(differences, hn::Zero(kEight)));
}

// Appends the differences that the mask selects.
HWY_INLINE void PackChanges(const uint16_t* before, const uint16_t* after, uint8_t mask,
                            uint16_t*& to) {
  Pack(hn::Sub(hn::LoadU(kEight, after), hn::LoadU(kEight, before)), mask, to);
}

// Appends the escapes among eight differences.
HWY_INLINE Eight CodesOf(const uint16_t* values, uint16_t*& escapes) {
  const Eight whole = hn::LoadU(kEight, values);
  const auto fits = hn::Eq(hn::ShiftRight<4>(hn::Add(whole, hn::Set(kEight, 8))), hn::Zero(kEight));
  Pack(whole, ~BitsOf(fits), escapes);
  return hn::IfThenElseZero(fits, hn::And(whole, hn::Set(kEight, 15)));
}

// Turns eight weights' indices into their entries.
HWY_INLINE void EncodeEntries(const uint16_t* values, uint16_t* entries, uint16_t*& escapes) {
  const Eight indices = hn::ShiftLeft<4>(hn::LoadU(kEight, entries));
  hn::StoreU(hn::Or(indices, CodesOf(values, escapes)), kEight, entries);
}

HWY_INLINE void EncodeEight(const uint16_t* values, std::byte* codes, uint16_t*& escapes) {
  const auto pairs = hn::BitCast(kPairs, CodesOf(values, escapes));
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

// Each of two passes over a bitmap fetches half of the floats, a little at each word.
HWY_INLINE void FetchHalf(const float* upcoming, size_t word, size_t pass) {
  if (upcoming == nullptr) return;
  hwy::Prefetch(upcoming + pass * kDeltaBlock / 2 + 32 * word);
  hwy::Prefetch(upcoming + pass * kDeltaBlock / 2 + 32 * word + 16);
}

// Writes the header, and the escapes, of which `end` is the end. Returns the block's bytes.
HWY_INLINE int64_t FinishBlock(uint32_t changed, bool sparse, const BlockValues& escapes,
                               uint16_t* end, std::byte* block) {
  const DeltaHeader header(changed, static_cast<uint32_t>(end - escapes.data()), sparse);
  *end = 0;
  std::memcpy(block + header.EscapesAt(), escapes.data(), header.Bytes() - header.EscapesAt());
  std::memcpy(block, &header, sizeof(header));
  return header.Bytes();
}

// Returns the number of changes. Unless the bitmap is `kKnown`, this makes it, and is both passes.
template <bool kKnown>
HWY_INLINE uint32_t PackAll(const uint16_t* before, const uint16_t* after, Bitmap& bitmap,
                            BlockValues& changes, const float* upcoming) {
  auto* masks = reinterpret_cast<uint8_t*>(bitmap.data());
  uint16_t* change = changes.data();
  for (size_t word = 0; word < bitmap.size(); ++word) {
    if (!kKnown) FetchHalf(upcoming, word, 0);
    FetchHalf(upcoming, word, 1);
#pragma GCC unroll 8
    for (size_t byte = 0; byte < 8; ++byte) {
      const size_t i = 8 * word + byte;
      const uint8_t mask = kKnown ? masks[i] : ChangedOfEight(before + 8 * i, after + 8 * i);
      PackChanges(before + 8 * i, after + 8 * i, mask, change);
      if (!kKnown) masks[i] = mask;
    }
  }
  return static_cast<uint32_t>(change - changes.data());
}

inline int64_t EncodeWithBitmap(const Bitmap& bitmap, BlockValues& changes, uint32_t changed,
                                std::byte* block) {
  std::memcpy(block + DeltaHeader::kBitmap, bitmap.data(), sizeof(bitmap));
  std::fill_n(&changes[changed], 8, 1);
  BlockValues escapes;
  uint16_t* escape = escapes.data();
#pragma GCC unroll 2
  for (size_t i = 0; i < changed; i += 8) {
    EncodeEight(&changes[i], block + DeltaHeader::kCodes + i / 2, escape);
  }
  return FinishBlock(changed, /*sparse=*/false, escapes, escape, block);
}

// Lists the set bits, and may write past the last. Each round takes kRound bits of a word whether
// it has them or not, since a branch for each would be mispredicted once a word.
template <int kRound>
HWY_INLINE void ListBits(const Bitmap& bitmap, uint16_t* indices, const float* upcoming) {
  for (size_t word = 0; word < bitmap.size(); ++word) {
    FetchHalf(upcoming, word, 1);
    uint64_t bits = bitmap[word];
    uint16_t* next = indices;
    indices += __builtin_popcountll(bits);
    do {
#pragma GCC unroll 8
      for (int i = 0; i < kRound; ++i, bits &= bits - 1) {
        *next++ = 64 * word + std::countr_zero(bits);
      }
    } while (bits != 0);
  }
}

inline int64_t EncodeSparse(const uint16_t* before, const uint16_t* after, const Bitmap& bitmap,
                            uint32_t changed, std::byte* block, const float* upcoming) {
  BlockValues entries;
  if (changed <= 2 * bitmap.size()) {
    ListBits<4>(bitmap, entries.data(), upcoming);
  } else {
    ListBits<8>(bitmap, entries.data(), upcoming);
  }
  BlockValues changes;
#pragma GCC unroll 4
  for (size_t i = 0; i < changed; ++i) changes[i] = after[entries[i]] - before[entries[i]];
  std::fill_n(&changes[changed], 8, 1);
  std::fill_n(&entries[changed], 8, 0);

  BlockValues escapes;
  uint16_t* escape = escapes.data();
  for (size_t i = 0; i < changed; i += 8) EncodeEntries(&changes[i], &entries[i], escape);
  entries[changed] = 0;
  std::memcpy(block + DeltaHeader::kEntries, entries.data(), (changed + size_t{1}) / 2 * 4);
  return FinishBlock(changed, /*sparse=*/true, escapes, escape, block);
}

// Whether over a tenth of the first weights have changed. It chooses the way, but not the result.
HWY_INLINE bool SeemsDense(const uint16_t* before, const uint16_t* after) {
  constexpr int kSample = 256;
  int changed = 0;
  for (int i = 0; i < kSample; i += 64) {
    changed += __builtin_popcountll(ChangedBits(before + i, after + i));
  }
  return changed > kSample / 10;
}

// One pass is the faster for a block with a bitmap. A sparse one needs no shuffles, which two
// passes can leave out.
inline int64_t EncodeBlock(const uint16_t* before, const uint16_t* after, std::byte* block,
                           BlockKinds kinds, const float* upcoming) {
  Bitmap bitmap;
  BlockValues changes;
  uint32_t changed = 0;
  const bool one_pass = SeemsDense(before, after);
  if (one_pass) {
    changed = PackAll<false>(before, after, bitmap, changes, upcoming);
  } else {
    for (size_t word = 0; word < bitmap.size(); ++word) {
      FetchHalf(upcoming, word, 0);
      bitmap[word] = ChangedBits(before + 64 * word, after + 64 * word);
      changed += __builtin_popcountll(bitmap[word]);
    }
  }
  if (changed == 0) {
    std::memset(block, 0, sizeof(DeltaHeader));
    return sizeof(DeltaHeader);
  }
  if (kinds == BlockKinds::kSmallest && SparseIsSmaller(changed)) {
    return EncodeSparse(before, after, bitmap, changed, block, upcoming);
  }
  if (!one_pass) PackAll<true>(before, after, bitmap, changes, upcoming);
  return EncodeWithBitmap(bitmap, changes, changed, block);
}

// Whether the counts are those of the bitmap and the codes. The block has those.
inline bool CheckBlock(DeltaHeader header, const std::byte* block) {
  uint32_t changed = 0;
  for (uint32_t at = DeltaHeader::kBitmap; at < DeltaHeader::kCodes; at += 8) {
    uint64_t bits = 0;
    std::memcpy(&bits, block + at, 8);
    changed += __builtin_popcountll(bits);
  }
  uint32_t escapes = 0;
  for (uint32_t at = DeltaHeader::kCodes; at < header.EscapesAt(); at += 4) {
    uint32_t codes = 0;
    std::memcpy(&codes, block + at, 4);
    escapes += __builtin_popcount(EscapesIn(codes));
  }
  return changed == header.changed() && escapes == header.escapes();
}

// The block has been checked, and has a bitmap.
inline void ApplyBlock(DeltaHeader header, const std::byte* block, uint16_t* weights) {
  BlockValues escapes;
  std::memcpy(escapes.data(), block + header.EscapesAt(), size_t{2} * header.escapes());
  const uint16_t* escape = escapes.data();
  BlockValues changes;
  for (size_t i = 0; i < header.changed(); i += 8) {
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
