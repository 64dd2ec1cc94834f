// Random bits for stochastic rounding. They are a function of a key and a counter, and so do not
// depend on who computes them or in what order. They do not resist an adversary.
//
//   const uint64_t key = ExtendKey(ExtendKey(KeyOf(tensor_name), step), chunk);
//   const uint32_t bits = RandomBits(key, element);
//
// This header holds only constexpr integer arithmetic, for CPUs and GPUs.
// kernels/cpu/random_bits-inl.h has the same bits for a vector of counters. Changing either would
// make a resumed run differ from one that was never stopped.

#ifndef FARSTEP_KERNELS_RANDOM_BITS_H_
#define FARSTEP_KERNELS_RANDOM_BITS_H_

#include <cstdint>
#include <string_view>

namespace farstep::kernels {

// A key that is unrelated to `key`, and to its extension by any other value. The multipliers here
// and below are those of SplitMix64 and MurmurHash3.
constexpr uint64_t ExtendKey(uint64_t key, uint64_t value) {
  uint64_t word = key + (value + 1) * 0x9e3779b97f4a7c15;
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

constexpr uint64_t KeyOf(std::string_view name) {
  uint64_t key = ExtendKey(0, name.size());
  for (const char letter : name) key = ExtendKey(key, static_cast<uint8_t>(letter));
  return key;
}

// 2^32 divided by the golden ratio.
inline constexpr uint32_t kRandomStride = 0x9e3779b9;
inline constexpr uint32_t kRandomFirstFactor = 0x85ebca6b;
inline constexpr uint32_t kRandomSecondFactor = 0xc2b2ae35;

// Uniform over keys, for any one counter. It uses only 32-bit products, which every SIMD
// instruction set has. The key's upper half enters midway: otherwise all keys would give one
// sequence, from different starts.
constexpr uint32_t RandomBits(uint64_t key, uint32_t counter) {
  uint32_t word = static_cast<uint32_t>(key) + counter * kRandomStride;
  word = (word ^ word >> 16) * kRandomFirstFactor;
  word = (word ^ word >> 13 ^ static_cast<uint32_t>(key >> 32)) * kRandomSecondFactor;
  return word ^ word >> 16;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_RANDOM_BITS_H_
