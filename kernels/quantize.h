// Gradients in 8 or 4 bits: the format, and the arithmetic of one group. Plain C++17, which a GPU
// runs as it stands, and which the CPU's vector code matches bit for bit.
//
// Each 32 elements of a span form a group, and the last group is filled up with zeros. A group is a
// bf16 scale followed by signed codes. With 4 bits, byte i has code i in its lower half and code
// i + 16 in its upper. An element stands for its code times the scale, limited to its dtype's
// finite range. A scale that is not finite makes the whole group NaN.
//
// A scale has so few significant bits, one for 8-bit codes and five for 4-bit ones, that its
// products are exact in bf16 and in fp16. So a server decodes into the gradient's own dtype, which
// takes no more memory than an exact push, and adds no rounding that could have a bias.
//
// A value becomes one of the two codes around it, with the probabilities that make it their mean,
// to within 2^-22 of the scale. So zero stays zero.

#ifndef FARSTEP_KERNELS_QUANTIZE_H_
#define FARSTEP_KERNELS_QUANTIZE_H_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "farstep/dtype.h"
#include "kernels/on_gpu.h"
#include "kernels/random_bits.h"

namespace farstep::kernels {

inline constexpr int kGroupElements = 32;
inline constexpr int kScaleBytes = 2;
// Of the fixed-point numbers to which the random bits are added.
inline constexpr int kFractionBits = 23;

// `bits` is 8 or 4, here and below.
constexpr int GroupBytes(int bits) { return kScaleBytes + kGroupElements * bits / 8; }
constexpr int64_t QuantizedBytes(int64_t elements, int bits) {
  return (elements + kGroupElements - 1) / kGroupElements * GroupBytes(bits);
}
constexpr float LargestCode(int bits) { return bits == 8 ? 127 : 7; }
constexpr float LargestValue(Dtype dtype) {
  if (dtype == Dtype::kBf16) return 0x1.fep127F;
  return dtype == Dtype::kFp16 ? 0x1.ffcp15F : 0x1.fffffep127F;
}

// How one span is quantized. It holds some of a chunk's elements, in runs.
struct QuantizeSpec {
  // Where the span's element `index` lies in the chunk. A group's random bits are those of the
  // counters from its first element's position on.
  constexpr uint32_t Position(uint32_t index) const {
    return first + index + (index < head ? 0 : (1 + (index - head) / run) * gap);
  }

  uint64_t key = 0;
  uint32_t first = 0;
  uint32_t head = UINT32_MAX;  // The first run's length.
  uint32_t run = 1;            // That of the later ones.
  uint32_t gap = 0;            // Before each of those.
  Dtype dtype = Dtype::kBf16;
  uint8_t bits = 8;
};

FARSTEP_ON_GPU inline uint32_t FloatBits(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

FARSTEP_ON_GPU inline float FloatWith(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// The least scale whose codes reach a magnitude with these bits, or NaN if that is not finite.
// Magnitudes are compared by their bits, because a NaN is then the largest.
FARSTEP_ON_GPU inline float ScaleFor(uint32_t peak, Dtype dtype, int bits) {
  if (peak >= 0x7f800000) return FloatWith(0x7fc00000);
  float least = FloatWith(peak) / LargestCode(bits);
  if (least < 0x1p-126F) least = 0x1p-126F;
  // Every fp16 number is a multiple of 2^-24. A larger scale's few bits make it one too.
  if (dtype == Dtype::kFp16 && least < 0x1p-20F) least = std::ceil(least * 0x1p24F) * 0x1p-24F;
  const uint32_t dropped = (1U << (15 + bits)) - 1;
  return FloatWith((FloatBits(least) + dropped) & ~dropped);
}

// Whether every code stands for its product with the scale.
FARSTEP_ON_GPU inline bool IsOrdinary(float scale, Dtype dtype, int bits) {
  return scale * LargestCode(bits) <= LargestValue(dtype);
}

FARSTEP_ON_GPU inline int32_t CodeFor(float value, float scale, const QuantizeSpec& spec,
                                      uint32_t counter) {
  float steps = value / scale;
  if (!IsOrdinary(scale, spec.dtype, spec.bits)) {
    if (std::isnan(scale)) return 0;
    // The first code beyond the dtype's range stands for its end, and so is less than a step away.
    const float end = LargestValue(spec.dtype) / scale;
    const float last = std::floor(end);
    if (std::fabs(steps) > last) {
      steps = std::copysign(last + (std::fabs(steps) - last) / (end - last), steps);
    }
  }
  const auto fixed = static_cast<int32_t>(steps * (1 << kFractionBits));
  const auto noise = static_cast<int32_t>(RandomBits(spec.key, counter) >> (32 - kFractionBits));
  return (fixed + noise) >> kFractionBits;
}

// Writes the group of kGroupElements `values` that begins with the span's element `index`.
template <int kBits>
FARSTEP_ON_GPU inline void QuantizeGroup(const QuantizeSpec& spec, uint32_t index,
                                         const float* values, uint16_t* to) {
  uint32_t peak = 0;
  for (int i = 0; i < kGroupElements; ++i) {
    const uint32_t magnitude = FloatBits(values[i]) & 0x7fffffff;
    if (magnitude > peak) peak = magnitude;
  }
  const float scale = ScaleFor(peak, spec.dtype, kBits);
  to[0] = static_cast<uint16_t>(FloatBits(scale) >> 16);

  const uint32_t position = spec.Position(index);
  const auto code = [&](int i) {
    return static_cast<uint32_t>(CodeFor(values[i], scale, spec, position + i));
  };
  const auto byte = [&](int i) {
    return (kBits == 8 ? code(i) : (code(i) & 15) | code(i + kGroupElements / 2) << 4) & 0xff;
  };
  for (int i = 0; i < kGroupElements * kBits / 16; ++i) {
    to[1 + i] = static_cast<uint16_t>(byte(2 * i) | byte(2 * i + 1) << 8);
  }
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_QUANTIZE_H_
