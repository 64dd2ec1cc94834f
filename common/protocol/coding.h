// The forms in which a gradient can be pushed.

#ifndef FARSTEP_COMMON_PROTOCOL_CODING_H_
#define FARSTEP_COMMON_PROTOCOL_CODING_H_

#include "farstep/types.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

constexpr v1::Coding CodingOf(Gradients gradients) {
  if (gradients == Gradients::kExact) return v1::CODING_EXACT;
  return gradients == Gradients::kInt8 ? v1::CODING_INT8 : v1::CODING_INT4;
}

// Of each element's code (kernels/quantize.h). The coding is not CODING_EXACT.
constexpr int CodeBits(v1::Coding coding) { return coding == v1::CODING_INT8 ? 8 : 4; }

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_CODING_H_
