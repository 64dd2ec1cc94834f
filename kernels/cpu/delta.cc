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

uint16_t PairAt(const std::byte* at) {
  uint16_t pair = 0;
  std::memcpy(&pair, at, sizeof(pair));
  return pair;
}

// The indices must rise, or two of a GPU's threads could write one weight.
bool CheckSparse(DeltaHeader header, const std::byte* block) {
  bool rising = true;
  int previous = -1;
  uint32_t escapes = 0;
  for (size_t i = 0; i < header.changed(); ++i) {
    const uint16_t entry = PairAt(block + DeltaHeader::kEntries + 2 * i);
    rising &= entry / 16 > previous;
    previous = entry / 16;
    escapes += entry % 16 == 0 ? 1 : 0;
  }
  return rising && header.changed() > 0 && escapes == header.escapes();
}

// `weights` are `count` of the block's, from the one with index `skip`.
void ApplySparse(DeltaHeader header, const std::byte* block, int64_t skip, int64_t count,
                 uint16_t* weights) {
  const std::byte* escape = block + header.EscapesAt();
  for (size_t i = 0; i < header.changed(); ++i) {
    const uint16_t entry = PairAt(block + DeltaHeader::kEntries + 2 * i);
    uint16_t difference = DifferenceOf(entry % 16);
    if (entry % 16 == 0) {
      difference = PairAt(escape);
      escape += 2;
    }
    const int64_t at = entry / 16 - skip;
    if (at >= 0 && at < count) weights[at] += difference;
  }
}

bool CheckBlock(DeltaHeader header, const std::byte* block) {
  if (header.sparse()) return CheckSparse(header, block);
  return header.changed() == 0 || ChosenTarget().kernels->check_block(header, block);
}

}  // namespace

int64_t EncodeDelta(const uint16_t* before, const uint16_t* after, int64_t size, std::byte* to,
                    BlockKinds kinds, const float* upcoming) {
  const auto encode = ChosenTarget().kernels->encode_block;
  int64_t bytes = 0;
  int64_t i = 0;
  for (; i + kDeltaBlock <= size; i += kDeltaBlock) {
    bytes += encode(before + i, after + i, to + bytes, kinds, upcoming ? upcoming + i : nullptr);
  }
  if (i == size) return bytes;
  Block padded_before{};
  Block padded_after{};
  std::copy(before + i, before + size, padded_before.begin());
  std::copy(after + i, after + size, padded_after.begin());
  return bytes + encode(padded_before.data(), padded_after.data(), to + bytes, kinds, nullptr);
}

bool CheckDelta(Delta delta, int64_t blocks) {
  for (; blocks > 0; --blocks) {
    if (delta.size() < sizeof(DeltaHeader)) return false;
    const DeltaHeader header = HeaderOf(delta);
    if (header.escapes() > header.changed() || header.Bytes() > delta.size()) return false;
    if (!CheckBlock(header, delta.data())) return false;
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
    if (header.sparse()) {
      ApplySparse(header, delta.data(), skip, count, weights);
    } else if (header.changed() > 0 && count == kDeltaBlock) {
      apply(header, delta.data(), weights);
    } else if (header.changed() > 0) {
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
