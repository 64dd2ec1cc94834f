// Making and applying the deltas of kernels/delta.h on the host. A delta may have any alignment,
// and its bytes are the same on every instruction set.

#ifndef FARSTEP_KERNELS_CPU_DELTA_H_
#define FARSTEP_KERNELS_CPU_DELTA_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/delta.h"

namespace farstep::kernels {

using Delta = std::span<const std::byte>;

// `to` has MostDeltaBytes(size). Returns the bytes used. Coding leaves the memory bus idle, so
// meanwhile it fetches `size` floats at `upcoming` into the cache, if that is given.
int64_t EncodeDelta(const uint16_t* before, const uint16_t* after, int64_t size, std::byte* to,
                    BlockKinds kinds = BlockKinds::kSmallest, const float* upcoming = nullptr);

// Whether these are exactly so many well-formed blocks. The functions below trust that.
[[nodiscard]] bool CheckDelta(Delta delta, int64_t blocks);

// The bytes of the first so many blocks.
int64_t DeltaBytes(Delta delta, int64_t blocks);

// Brings `size` weights up to date, the first of which is weight `skip` of the first block.
void ApplyDelta(Delta delta, int64_t skip, int64_t size, uint16_t* weights);

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_DELTA_H_
