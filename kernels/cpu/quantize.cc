#include "kernels/cpu/quantize.h"

#include <array>
#include <cstring>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"

namespace farstep::kernels {

void Quantize(const QuantizeSpec& spec, const void* values, int64_t size, std::byte* to) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  const auto quantize = KernelsFor(spec.dtype).quantize_groups;
  const int64_t groups = size / kGroupElements;
  const int64_t done = groups * kGroupElements;
  quantize(spec, 0, values, groups, to);
  if (done == size) return;
  const int64_t width = SizeOf(spec.dtype);
  std::array<float, kGroupElements> padded{};
  std::memcpy(padded.data(), static_cast<const std::byte*>(values) + done * width,
              (size - done) * width);
  quantize(spec, done, padded.data(), 1, to + groups * GroupBytes(spec.bits));
}

void Dequantize(const std::byte* from, int bits, int64_t size, Dtype dtype, void* to) {
  const ScopedFloatMode mode(Subnormals::kKeep);
  const auto dequantize = KernelsFor(dtype).dequantize_groups;
  const int64_t groups = size / kGroupElements;
  const int64_t done = groups * kGroupElements;
  dequantize(from, bits, groups, LargestValue(dtype), to);
  if (done == size) return;
  const int64_t width = SizeOf(dtype);
  std::array<float, kGroupElements> padded{};
  dequantize(from + groups * GroupBytes(bits), bits, 1, LargestValue(dtype), padded.data());
  std::memcpy(static_cast<std::byte*>(to) + done * width, padded.data(), (size - done) * width);
}

}  // namespace farstep::kernels
