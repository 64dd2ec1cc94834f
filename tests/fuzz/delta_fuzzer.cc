// Bytes as a delta, through the check and then the CPU's and the GPU's decoders, and bytes as new
// weights, through the encoder and back. The first two choose the range, the instruction set,
// the kinds of block and how far apart the changes lie.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "kernels/cpu/delta.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/tile.h"
#include "tests/kernels/delta_reference.h"

namespace farstep::kernels {
namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

void Decode(std::vector<std::byte> delta, int64_t blocks, int64_t skip) {
  const auto expected = ReadDifferences(delta, blocks);
  Require(CheckDelta(delta, blocks) == expected.has_value());
  if (!expected) return;
  std::vector<uint16_t> weights(blocks * kDeltaBlock - skip - skip % 5);
  ApplyDelta(delta, skip, std::ssize(weights), weights.data());
  Require(std::equal(weights.begin(), weights.end(), expected->begin() + skip));

  weights.assign(kDeltaBlock - skip, 0);
  const uint64_t unedited = 0;
  const Tile tile{reinterpret_cast<std::byte*>(weights.data()), delta.data(),
                  static_cast<uint32_t>(2 * weights.size()), static_cast<uint32_t>(skip)};
  for (uint32_t thread = 0; thread < kTileThreads; ++thread) PatchShare(tile, &unedited, thread);
  Require(std::equal(weights.begin(), weights.end(), expected->begin() + skip));
}

void Try(int64_t skip, unsigned choice, std::span<const std::byte> bytes) {
  static const auto kSets = AvailableInstructionSets();
  Require(ForceInstructionSet(kSets[choice / 16 % kSets.size()]));
  Decode({bytes.begin(), bytes.end()}, 1 + choice % 2, skip);

  // A fuzzer seldom finds counts that agree, so it also gets a true delta with one byte changed.
  const size_t stride = std::array{1, 2, 12, 61}[choice / 4 % 4];
  const size_t count = std::min<size_t>(bytes.size() / 2, 3 * kDeltaBlock / stride);
  std::vector<uint16_t> after(count * stride);
  for (size_t i = 0; i < count; ++i) std::memcpy(&after[i * stride], &bytes[2 * i], 2);
  const int64_t size = std::ssize(after);
  std::vector<uint16_t> weights(size);
  std::vector<std::byte> delta(MostDeltaBytes(size));
  delta.resize(EncodeDelta(weights.data(), after.data(), size, delta.data(),
                           choice / 2 % 2 == 0 ? BlockKinds::kSmallest : BlockKinds::kBitmapOnly));
  ApplyDelta(delta, 0, size, weights.data());
  Require(weights == after && CheckDelta(delta, DeltaBlocks(size)));
  delta[after[0] % delta.size()] ^= bytes.back();
  Decode(delta, DeltaBlocks(size), skip);
}

}  // namespace
}  // namespace farstep::kernels

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 4) return 0;
  farstep::kernels::Try(15 * int64_t{data[0]}, data[1],
                        std::as_bytes(std::span(data + 2, size - 2)));
  return 0;
}
