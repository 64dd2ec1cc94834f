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

#ifndef FARSTEP_KERNELS_DELTA_H_
#define FARSTEP_KERNELS_DELTA_H_

#include <cstdint>

namespace farstep::kernels {

inline constexpr int64_t kDeltaBlock = 4096;

// A block's counts, and from those the offsets of its parts.
struct DeltaHeader {
  static constexpr uint32_t kBitmap = 4;
  static constexpr uint32_t kCodes = kBitmap + kDeltaBlock / 8;

  constexpr uint32_t EscapesAt() const { return kCodes + (changed + 7U) / 8 * 4; }
  constexpr uint32_t Bytes() const {
    return changed == 0 ? kBitmap : EscapesAt() + (escapes + 1U) / 2 * 4;
  }

  uint16_t changed = 0;
  uint16_t escapes = 0;
};

constexpr int64_t DeltaBlocks(int64_t weights) { return (weights + kDeltaBlock - 1) / kDeltaBlock; }

constexpr int64_t MostDeltaBytes(int64_t weights) {
  return DeltaBlocks(weights) * DeltaHeader{kDeltaBlock, kDeltaBlock}.Bytes();
}

// Marks, with the lowest of its bits, each of eight codes that is an escape.
constexpr uint32_t EscapesIn(uint32_t codes) {
  return ~(codes | codes >> 1 | codes >> 2 | codes >> 3) & 0x11111111;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_DELTA_H_
