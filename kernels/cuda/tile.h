// What one GPU thread does to pack, unpack, patch or checksum. Plain C++17, so tests run it on the
// CPU.
//
// A launch takes a table of tiles, cut from any number of tensors, and gives each tile one block.
// It also takes an array of sums.

#ifndef FARSTEP_KERNELS_CUDA_TILE_H_
#define FARSTEP_KERNELS_CUDA_TILE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/checksum.h"
#include "kernels/delta.h"
#include "kernels/on_gpu.h"

namespace farstep::kernels {

inline constexpr uint32_t kTileBytes = 32 << 10;
inline constexpr uint32_t kTileThreads = 256;

// The widest load. Copies use it where both ends are aligned to it.
struct alignas(16) Quad {
  uint64_t low;
  uint64_t high;
};

struct Tile {
  std::byte* tensor = nullptr;  // Any alignment, but that of weights for a patch.
  std::byte* packed = nullptr;  // The tile's place in the staging buffer.
  uint32_t bytes = 0;
  // The index of its first 64-bit word in the checksummed span, or of its first weight in the block
  // of a delta.
  uint32_t first = 0;
  // The index of its sum. The checksum kernel adds the tile's terms to that. The kernels that write
  // tensors leave the tile alone unless it is zero.
  uint32_t sum = 0;
};

FARSTEP_ON_GPU inline bool IsAligned(const std::byte* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

// The kTileThreads shares together copy each byte once.
FARSTEP_ON_GPU inline void CopyShare(std::byte* to, const std::byte* from, uint32_t bytes,
                                     uint32_t thread) {
  const bool aligned = IsAligned(to, sizeof(Quad)) && IsAligned(from, sizeof(Quad));
  const uint32_t quads = aligned ? bytes / sizeof(Quad) : 0;
  for (uint32_t i = thread; i < quads; i += kTileThreads) {
    reinterpret_cast<Quad*>(to)[i] = reinterpret_cast<const Quad*>(from)[i];
  }
  for (uint32_t i = quads * sizeof(Quad) + thread; i < bytes; i += kTileThreads) to[i] = from[i];
}

FARSTEP_ON_GPU inline void PackShare(const Tile& tile, uint32_t thread) {
  CopyShare(tile.packed, tile.tensor, tile.bytes, thread);
}

FARSTEP_ON_GPU inline void UnpackShare(const Tile& tile, const uint64_t* sums, uint32_t thread) {
  if (sums[tile.sum] == 0) CopyShare(tile.tensor, tile.packed, tile.bytes, thread);
}

FARSTEP_ON_GPU inline uint32_t CountBits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// A weight before the tile's first wraps around, and is left out like those after its last.
FARSTEP_ON_GPU inline void AddDifference(const Tile& tile, uint32_t index, uint16_t difference) {
  const uint32_t weight = index - tile.first;
  if (weight < tile.bytes / 2) reinterpret_cast<uint16_t*>(tile.tensor)[weight] += difference;
}

// The threads take the entries in turn. One that meets an escape counts those before it.
FARSTEP_ON_GPU inline void PatchSparseShare(const Tile& tile, DeltaHeader header, uint32_t thread) {
  const auto* entries = reinterpret_cast<const uint16_t*>(tile.packed + DeltaHeader::kEntries);
  const auto* escapes = reinterpret_cast<const uint16_t*>(tile.packed + header.EscapesAt());
  uint32_t counted = 0;
  for (uint32_t i = thread; i < header.changed(); i += kTileThreads) {
    const uint32_t code = entries[i] % 16;
    for (; code == 0 && counted < i; ++counted) escapes += entries[counted] % 16 == 0 ? 1 : 0;
    AddDifference(tile, entries[i] / 16, code == 0 ? *escapes : DifferenceOf(code));
  }
}

// Each thread takes 16 weights. It finds its codes by counting for itself: those words are in the
// cache, and no thread waits for another.
FARSTEP_ON_GPU inline void PatchBitmapShare(const Tile& tile, DeltaHeader header, uint32_t thread) {
  static_assert(16 * kTileThreads == kDeltaBlock);
  const auto* bitmap = reinterpret_cast<const uint32_t*>(tile.packed + DeltaHeader::kBitmap);
  const auto* codes = reinterpret_cast<const uint32_t*>(tile.packed + DeltaHeader::kCodes);
  const auto* escapes = reinterpret_cast<const uint16_t*>(tile.packed + header.EscapesAt());
  const uint32_t shift = thread % 2 * 16;
  const uint32_t own = bitmap[thread / 2] >> shift & 0xffff;
  if (own == 0) return;

  uint32_t code = CountBits(bitmap[thread / 2] & ((1U << shift) - 1));
  for (uint32_t i = 0; i < thread / 2; ++i) code += CountBits(bitmap[i]);
  escapes += CountBits(EscapesIn(codes[code / 8]) & ((1U << code % 8 * 4) - 1));
  for (uint32_t i = 0; i < code / 8; ++i) escapes += CountBits(EscapesIn(codes[i]));

  for (uint32_t bit = 0; bit < 16; ++bit) {
    if ((own >> bit & 1) == 0) continue;
    const uint32_t nibble = codes[code / 8] >> code % 8 * 4 & 15;
    ++code;
    AddDifference(tile, 16 * thread + bit, nibble == 0 ? *escapes++ : DifferenceOf(nibble));
  }
}

// `packed` is a checked block of a delta, aligned to four bytes.
FARSTEP_ON_GPU inline void PatchShare(const Tile& tile, const uint64_t* sums, uint32_t thread) {
  if (sums[tile.sum] != 0) return;
  const auto header = *reinterpret_cast<const DeltaHeader*>(tile.packed);
  if (header.sparse()) {
    PatchSparseShare(tile, header, thread);
  } else if (header.changed() > 0) {
    PatchBitmapShare(tile, header, thread);
  }
}

// Little-endian, and padded with zeros where fewer than eight bytes are `left`.
FARSTEP_ON_GPU inline uint64_t LoadWord(const std::byte* at, uint32_t left) {
  if (left >= 8 && IsAligned(at, 8)) return *reinterpret_cast<const uint64_t*>(at);
  uint64_t word = 0;
  for (uint32_t i = 0; i < 8 && i < left; ++i) word |= static_cast<uint64_t>(at[i]) << (8 * i);
  return word;
}

// The shares of all of a span's tiles add up to its checksum.
FARSTEP_ON_GPU inline uint64_t ChecksumShare(const Tile& tile, uint32_t thread) {
  uint64_t sum = 0;
  for (uint32_t i = thread; 8 * i < tile.bytes; i += kTileThreads) {
    sum += ChecksumTerm(LoadWord(tile.tensor + 8 * i, tile.bytes - 8 * i), tile.first + i);
  }
  return sum;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CUDA_TILE_H_
