#ifndef FARSTEP_BENCH_RULES_ROOF_H_
#define FARSTEP_BENCH_RULES_ROOF_H_

#include <cstdint>

#include "kernels/cpu/update.h"

namespace farstep::bench {

// Reads and rewrites every byte that kernels::Update would, with no arithmetic: the speed of
// memory. It prefetches `ahead` elements ahead, or not at all for 0. The weights must be 16-bit and
// lie on the gradient, every array must start on a cache line, and the size is a multiple of 512.
void MoveLikeRule(kernels::Rule rule, const kernels::RuleSpans& spans, int64_t ahead);

}  // namespace farstep::bench

#endif  // FARSTEP_BENCH_RULES_ROOF_H_
