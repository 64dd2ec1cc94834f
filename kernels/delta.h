// The lossless coding of the change in 16-bit weights, for CPUs and GPUs.
//
// An entropy coder would be smaller. But this one is a byte shuffle for every eight weights, with
// no branch on the data, and its blocks decode independently: on the client's threads, or with a
// CUDA block each.
//
// A weight's difference is its new bits minus its old ones, modulo 2^16. A delta is a series of
// blocks, each for kDeltaBlock weights, with zero differences past the last weight. A block is
// little-endian, and each of its parts is padded to a multiple of four bytes:
//
//   changed, escapes   two 16-bit counts; if `changed` is zero, nothing follows
//   bitmap             one bit for each weight, lowest first: whether its difference is not zero
//   codes              four bits for each set bit: a difference from -8 to 7, or 0 for an escape;
//                      the padding is ones
//   escapes            the whole difference for each code of 0
//
// The bitmap alone is a sixteenth of the weights, so rare changes take a sparse block instead. It
// has the top bit of `changed` set, at least one change, and in place of the bitmap and the codes:
//
//   entries            16 bits for each change, in the weights' order: 16 times the weight's index,
//                      plus its code

#ifndef FARSTEP_KERNELS_DELTA_H_
#define FARSTEP_KERNELS_DELTA_H_

#include <cstdint>

namespace farstep::kernels {

inline constexpr int64_t kDeltaBlock = 4096;

// Released clients know only bitmaps.
enum class BlockKinds : uint8_t { kBitmapOnly, kSmallest };

// A block's kind and counts, and from those the offsets of its parts.
class DeltaHeader {
 public:
  static constexpr uint32_t kBitmap = 4;
  static constexpr uint32_t kCodes = kBitmap + kDeltaBlock / 8;
  static constexpr uint32_t kEntries = 4;

  constexpr DeltaHeader() = default;
  constexpr DeltaHeader(uint32_t changed, uint32_t escapes, bool sparse)
      : changed_(static_cast<uint16_t>(changed | (sparse ? kSparseBit : 0))),
        escapes_(static_cast<uint16_t>(escapes)) {}

  constexpr bool sparse() const { return (changed_ & kSparseBit) != 0; }
  constexpr uint32_t changed() const { return changed_ & ~kSparseBit; }
  constexpr uint32_t escapes() const { return escapes_; }

  constexpr uint32_t EscapesAt() const {
    return sparse() ? kEntries + (changed() + 1) / 2 * 4 : kCodes + (changed() + 7) / 8 * 4;
  }
  constexpr uint32_t Bytes() const {
    return changed() == 0 ? kBitmap : EscapesAt() + (escapes() + 1) / 2 * 4;
  }

 private:
  static constexpr uint32_t kSparseBit = 0x8000;

  uint16_t changed_ = 0;
  uint16_t escapes_ = 0;
};

constexpr bool SparseIsSmaller(uint32_t changed) {
  return DeltaHeader(changed, 0, true).Bytes() < DeltaHeader(changed, 0, false).Bytes();
}

constexpr int64_t DeltaBlocks(int64_t weights) { return (weights + kDeltaBlock - 1) / kDeltaBlock; }

constexpr int64_t MostDeltaBytes(int64_t weights) {
  return DeltaBlocks(weights) * DeltaHeader(kDeltaBlock, kDeltaBlock, false).Bytes();
}

// Of a code that is not an escape.
constexpr uint16_t DifferenceOf(uint32_t code) { return static_cast<uint16_t>((code ^ 8) - 8); }

// Marks, with the lowest of its bits, each of eight codes that is an escape.
constexpr uint32_t EscapesIn(uint32_t codes) {
  return ~(codes | codes >> 1 | codes >> 2 | codes >> 3) & 0x11111111;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_DELTA_H_
