// The copy that bypasses the cache.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_COPY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_COPY_INL_H_
#undef FARSTEP_KERNELS_CPU_COPY_INL_H_
#else
#define FARSTEP_KERNELS_CPU_COPY_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

inline constexpr int64_t kLineBytes = 64;

HWY_INLINE bool StartsLine(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kLineBytes == 0;
}

// Copies whole vectors, from `offset` on, to where they are aligned. The caller flushes the stores.
template <int64_t kBytes>
HWY_INLINE void StreamVectors(const void* from, int64_t offset, void* to) {
  constexpr hn::ScalableTag<uint8_t> kU8;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kBytes; i += hn::MaxLanes(kU8)) {
    hn::Stream(hn::LoadU(kU8, static_cast<const uint8_t*>(from) + offset + i), kU8,
               static_cast<uint8_t*>(to) + offset + i);
  }
}

inline void StreamCopy(const void* from, int64_t size, void* to) {
  const auto* source = static_cast<const uint8_t*>(from);
  auto* target = static_cast<uint8_t*>(to);
  int64_t i = std::min(size, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes));
  std::memcpy(target, source, i);
  for (; i + kLineBytes <= size; i += kLineBytes) StreamVectors<kLineBytes>(source, i, target);
  std::memcpy(target + i, source + i, size - i);
  hwy::FlushStream();
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_COPY_INL_H_
