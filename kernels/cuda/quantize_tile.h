// What one GPU thread does to quantize gradients. Plain C++17, so tests run it on the CPU.

#ifndef FARSTEP_KERNELS_CUDA_QUANTIZE_TILE_H_
#define FARSTEP_KERNELS_CUDA_QUANTIZE_TILE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cuda/tile.h"
#include "kernels/quantize.h"

namespace farstep::kernels {

// A group for each thread, so that none waits for another.
inline constexpr uint32_t kQuantizeTileElements = kTileThreads * kGroupElements;

FARSTEP_ON_GPU inline float WidenHalf(uint32_t bits, Dtype dtype) {
  if (dtype == Dtype::kBf16) return FloatWith(bits << 16);
  const uint32_t magnitude = bits & 0x7fff;
  // The factor makes up for the exponents' biases, and normalizes a subnormal.
  const uint32_t finite = FloatBits(FloatWith(magnitude << 13) * 0x1p112F);
  return FloatWith((bits & 0x8000) << 16 | (magnitude < 0x7c00 ? finite : 0x7fc00000));
}

// Zeros take the place of whatever is beyond the bytes that are `left`. Any alignment.
template <uint32_t kWidth>
FARSTEP_ON_GPU inline void LoadGroup(const std::byte* from, uint32_t left, Dtype dtype,
                                     float* values) {
  constexpr uint32_t kInWord = 8 / kWidth;
  const bool whole = left >= kGroupElements * kWidth && IsAligned(from, sizeof(Quad));
  const auto word_at = [&](uint32_t at) { return at < left ? LoadWord(from + at, left - at) : 0; };
  for (uint32_t first = 0; first < kGroupElements; first += 2 * kInWord) {
    const uint32_t at = first * kWidth;
    const Quad quad =
        whole ? *reinterpret_cast<const Quad*>(from + at) : Quad{word_at(at), word_at(at + 8)};
    for (uint32_t i = 0; i < 2 * kInWord; ++i) {
      const auto bits =
          static_cast<uint32_t>((i < kInWord ? quad.low : quad.high) >> i % kInWord * 8 * kWidth);
      values[first + i] = kWidth == 4 ? FloatWith(bits) : WidenHalf(bits & 0xffff, dtype);
    }
  }
}

// The tile has at most kQuantizeTileElements of a span, from its element `first` on, and `sum` is
// the index of the span's spec. `packed` is aligned to two bytes.
FARSTEP_ON_GPU inline void QuantizeShare(const Tile& tile, const QuantizeSpec* specs,
                                         uint32_t thread) {
  const QuantizeSpec spec = specs[tile.sum];
  const uint32_t index = thread * kGroupElements;
  const auto at = static_cast<uint32_t>(index * SizeOf(spec.dtype));
  if (at >= tile.bytes) return;
  float values[kGroupElements];
  if (spec.dtype == Dtype::kFp32) {
    LoadGroup<4>(tile.tensor + at, tile.bytes - at, spec.dtype, values);
  } else {
    LoadGroup<2>(tile.tensor + at, tile.bytes - at, spec.dtype, values);
  }
  auto* to = reinterpret_cast<uint16_t*>(tile.packed + thread * GroupBytes(spec.bits));
  if (spec.bits == 8) {
    QuantizeGroup<8>(spec, tile.first + index, values, to);
  } else {
    QuantizeGroup<4>(spec, tile.first + index, values, to);
  }
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CUDA_QUANTIZE_TILE_H_
