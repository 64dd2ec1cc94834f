// How tensors are cut into chunks, and regions into pieces.

#ifndef FARSTEP_COMMON_PROTOCOL_LAYOUT_H_
#define FARSTEP_COMMON_PROTOCOL_LAYOUT_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "farstep/types.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

constexpr int64_t ChunkCount(int64_t elements) {
  return (elements + kChunkElements - 1) / kChunkElements;
}

constexpr int64_t ChunkSize(int64_t elements, int64_t chunk) {
  return std::min(kChunkElements, elements - chunk * kChunkElements);
}

// Checks the name, dtype, layout and shape, and returns the number of elements.
absl::StatusOr<int64_t> CountElements(const v1::Tensor& tensor);

inline Dtype DtypeOf(const v1::Tensor& tensor) { return static_cast<Dtype>(tensor.dtype()); }

// Such as "bf16[768, 3072]", followed by any layout but the default. That has been checked.
std::string TypeOf(const v1::Tensor& tensor);

absl::Status CheckRegion(const Region& region, int64_t elements);

// The number of the region's elements that lie before `position` in the tensor.
int64_t ElementsBefore(const Region& region, int64_t position);

// The part of a checked region that lies in one chunk. In the region's dense buffer it is the
// `size` elements from `begin`.
struct Piece {
  Piece(const Region& region, int64_t chunk);

  bool contiguous() const { return size == 0 || begin % region.run + size <= region.run; }
  // Of its first element, in the chunk. It is not empty.
  int64_t offset() const {
    return region.offset + begin / region.run * region.stride + begin % region.run -
           chunk * kChunkElements;
  }

  // Calls visit(offset in the chunk, offset in the piece, length) for each run, in order.
  template <typename Visit>
  void ForEachRun(Visit visit) const {
    for (int64_t done = 0; done < size;) {
      const int64_t row = (begin + done) / region.run;
      const int64_t column = (begin + done) % region.run;
      const int64_t length = std::min(region.run - column, size - done);
      visit(region.offset + row * region.stride + column - chunk * kChunkElements, done, length);
      done += length;
    }
  }

  Region region;
  int64_t chunk;
  int64_t begin;
  int64_t size;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_LAYOUT_H_
