#include "kernels/cpu/delta.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/targets.h"

namespace farstep::kernels {
namespace {

using Block = std::array<uint16_t, kDeltaBlock>;

DeltaHeader HeaderOf(Delta delta) {
  DeltaHeader header;
  std::memcpy(static_cast<void*>(&header), delta.data(), sizeof(header));
  return header;
}

}  // namespace

int64_t EncodeDelta(const uint16_t* before, const uint16_t* after, int64_t size, std::byte* to,
                    const float* upcoming) {
  const auto encode = ChosenTarget().kernels->encode_block;
  int64_t bytes = 0;
  int64_t i = 0;
  for (; i + kDeltaBlock <= size; i += kDeltaBlock) {
    bytes += encode(before + i, after + i, to + bytes, upcoming ? upcoming + i : nullptr);
  }
  if (i == size) return bytes;
  Block padded_before{};
  Block padded_after{};
  std::copy(before + i, before + size, padded_before.begin());
  std::copy(after + i, after + size, padded_after.begin());
  return bytes + encode(padded_before.data(), padded_after.data(), to + bytes, nullptr);
}

bool CheckDelta(Delta delta, int64_t blocks) {
  for (; blocks > 0; --blocks) {
    if (delta.size() < sizeof(DeltaHeader)) return false;
    const DeltaHeader header = HeaderOf(delta);
    if (header.escapes > header.changed || header.Bytes() > delta.size()) return false;
    if (header.changed > 0 && !ChosenTarget().kernels->check_block(header, delta.data())) {
      return false;
    }
    delta = delta.subspan(header.Bytes());
  }
  return delta.empty();
}

int64_t DeltaBytes(Delta delta, int64_t blocks) {
  int64_t bytes = 0;
  for (; blocks > 0; --blocks) bytes += HeaderOf(delta.subspan(bytes)).Bytes();
  return bytes;
}

void ApplyDelta(Delta delta, int64_t skip, int64_t size, uint16_t* weights) {
  const auto apply = ChosenTarget().kernels->apply_block;
  for (; size > 0; skip = 0) {
    const DeltaHeader header = HeaderOf(delta);
    const int64_t count = std::min(size, kDeltaBlock - skip);
    if (header.changed > 0 && count == kDeltaBlock) {
      apply(header, delta.data(), weights);
    } else if (header.changed > 0) {
      Block padded{};
      std::copy_n(weights, count, &padded[skip]);
      apply(header, delta.data(), padded.data());
      std::copy_n(&padded[skip], count, weights);
    }
    delta = delta.subspan(header.Bytes());
    weights += count;
    size -= count;
  }
}

}  // namespace farstep::kernels
