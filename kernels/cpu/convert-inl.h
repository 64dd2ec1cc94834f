// The element-wise kernels between a dtype and fp32.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_CONVERT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_CONVERT_INL_H_
#undef FARSTEP_KERNELS_CPU_CONVERT_INL_H_
#else
#define FARSTEP_KERNELS_CPU_CONVERT_INL_H_
#endif

#include <array>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

template <class Format>
HWY_FLATTEN void Widen(const void* from, int64_t size, float* to) {
  const auto* elements = static_cast<const typename Format::Element*>(from);
  ForEachVector(0, size, [=](int64_t i, auto count) HWY_ATTR {
    Store<Fp32>(Load<Format>(elements + i, count), to + i, count);
  });
}

template <class Format>
HWY_FLATTEN void Accumulate(const void* from, int64_t size, float* sum) {
  const auto* elements = static_cast<const typename Format::Element*>(from);
  ForEachVector(0, size, [=](int64_t i, auto count) HWY_ATTR {
    const Floats addend = Load<Format>(elements + i, count);
    Store<Fp32>(hn::Add(Load<Fp32>(sum + i, count), addend), sum + i, count);
  });
}

template <class Format>
HWY_FLATTEN void Narrow(const float* from, int64_t size, void* to) {
  auto* elements = static_cast<typename Format::Element*>(to);
  int64_t done = 0;
  for (; done + 2 * kLanes <= size; done += 2 * kLanes) {
    NarrowTwo<Format>(from + done, elements + done);
  }
  ForEachVector(done, size, [=](int64_t i, auto count) HWY_ATTR {
    Store<Format>(Load<Fp32>(from + i, count), elements + i, count);
  });
}

// The nearest values that the format can hold.
template <class Format>
HWY_INLINE Floats Round(Floats values) {
  std::array<typename Format::Element, kLanes> buffer{};
  Format::Store(values, buffer.data());
  return Format::Load(buffer.data());
}

template <class Format>
HWY_FLATTEN void AdoptEdits(const void* weight, int64_t size, float* master) {
  const auto* elements = static_cast<const typename Format::Element*>(weight);
  ForEachVector(0, size, [=](int64_t i, auto count) HWY_ATTR {
    const Floats theirs = Load<Format>(elements + i, count);
    const Floats ours = Load<Fp32>(master + i, count);
    const auto same = hn::Eq(hn::BitCast(kU32, theirs), hn::BitCast(kU32, Round<Format>(ours)));
    Store<Fp32>(hn::IfThenElse(hn::RebindMask(kF32, same), ours, theirs), master + i, count);
  });
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_CONVERT_INL_H_
