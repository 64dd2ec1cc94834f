// Gradients to and from the format of kernels/quantize.h. The bits are the same on every
// instruction set, and on a GPU.

#ifndef FARSTEP_KERNELS_CPU_QUANTIZE_H_
#define FARSTEP_KERNELS_CPU_QUANTIZE_H_

#include <cstddef>
#include <cstdint>

#include "farstep/dtype.h"
#include "kernels/quantize.h"

namespace farstep::kernels {

// Writes QuantizedBytes(size, spec.bits), at any alignment. `size` is below 2^32.
void Quantize(const QuantizeSpec& spec, const void* values, int64_t size, std::byte* to);

// Reads as many, which may be any bytes at all, and writes `size` elements.
void Dequantize(const std::byte* from, int bits, int64_t size, Dtype dtype, void* to);

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_QUANTIZE_H_
