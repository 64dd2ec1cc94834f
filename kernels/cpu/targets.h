// The kernels as compiled for each instruction set. Internal to kernels/cpu.
//
// Nothing is compiled for the build machine. On x86-64, "scalar" runs anywhere, "sse4" needs
// SSE4.2, AES and CLMUL, "avx2" needs AVX2, FMA, F16C and BMI2, and "avx512" needs AVX-512 F, VL,
// DQ and BW. The compiler fuses no operations on its own, and a span's tail goes through the same
// vector code in a padded buffer, so no result depends on an element's position.

#ifndef FARSTEP_KERNELS_CPU_TARGETS_H_
#define FARSTEP_KERNELS_CPU_TARGETS_H_

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/delta.h"
#include "kernels/quantize.h"

namespace farstep::kernels {

// The functions of kernels.h for one dtype. They run in whatever floating-point mode they find.
struct DtypeKernels {
  void (*adam_update)(const AdamStep& step, AdamSpans spans);
  void (*adam_update_from_fp32)(const AdamStep& step, AdamSpans spans);
  void (*adam_weights)(const AdamStep& step, AdamSpans spans);
  void (*adam_weights_from_fp32)(const AdamStep& step, AdamSpans spans);
  double (*sum_of_squares_in_fp32)(const void* values, int64_t size, void* copy);
  double (*sum_of_squares_in_fp64)(const void* values, int64_t size);
  void (*widen)(const void* from, int64_t size, float* to);
  void (*accumulate)(const void* from, int64_t size, float* sum);
  void (*narrow)(const float* from, int64_t size, void* to);
  void (*adopt_edits)(const void* weight, int64_t size, float* master);
  void (*quantize_groups)(const QuantizeSpec& spec, uint32_t index, const void* from,
                          int64_t groups, std::byte* to);
  void (*dequantize_groups)(const std::byte* from, int bits, int64_t groups, float largest,
                            void* to);
};

struct TargetKernels {
  DtypeKernels bf16;
  DtypeKernels fp16;
  DtypeKernels fp32;
  uint64_t (*checksum)(const void* bytes, int64_t size, int64_t offset);
  uint64_t (*stream_copy_and_checksum)(const void* from, int64_t size, void* to);
  void (*stream_copy)(const void* from, int64_t size, void* to);
  int64_t (*encode_block)(const uint16_t* before, const uint16_t* after, std::byte* block,
                          BlockKinds kinds, const float* upcoming);
  bool (*check_block)(DeltaHeader header, const std::byte* block);
  void (*apply_block)(DeltaHeader header, const std::byte* block, uint16_t* weights);
};

struct Target {
  std::string_view name;
  const TargetKernels* kernels;
};

// The targets that this CPU can run, best first. Never empty.
std::vector<Target> DetectTargets();

// The one in use.
Target& ChosenTarget();

inline const DtypeKernels& KernelsFor(Dtype dtype) {
  const TargetKernels& kernels = *ChosenTarget().kernels;
  if (dtype == Dtype::kBf16) return kernels.bf16;
  return dtype == Dtype::kFp16 ? kernels.fp16 : kernels.fp32;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_TARGETS_H_
