// RandomBits (kernels/random_bits.h) for a vector of counters.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_RANDOM_BITS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_RANDOM_BITS_INL_H_
#undef FARSTEP_KERNELS_CPU_RANDOM_BITS_INL_H_
#else
#define FARSTEP_KERNELS_CPU_RANDOM_BITS_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/random_bits.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

// Lane i has RandomBits(key, first + i).
HWY_INLINE auto RandomLanes(uint64_t key, uint32_t first) {
  const auto steps = hn::Mul(hn::Iota(kU32, 0), hn::Set(kU32, kRandomStride));
  auto words = hn::Add(hn::Set(kU32, static_cast<uint32_t>(key) + first * kRandomStride), steps);
  words = hn::Mul(hn::Xor(words, hn::ShiftRight<16>(words)), hn::Set(kU32, kRandomFirstFactor));
  words = hn::Xor(hn::Xor(words, hn::ShiftRight<13>(words)),
                  hn::Set(kU32, static_cast<uint32_t>(key >> 32)));
  words = hn::Mul(words, hn::Set(kU32, kRandomSecondFactor));
  return hn::Xor(words, hn::ShiftRight<16>(words));
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_RANDOM_BITS_INL_H_
