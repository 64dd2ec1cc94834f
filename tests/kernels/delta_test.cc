#include "kernels/cpu/delta.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cpu/kernels.h"
#include "kernels/cuda/tile.h"
#include "tests/kernels/delta_reference.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

using Weights = std::vector<uint16_t>;

std::vector<std::byte> BytesOf(const Weights& pairs) {
  const auto bytes = std::as_bytes(std::span(pairs));
  return {bytes.begin(), bytes.end()};
}

// As a GPU does, with a tile for each block.
void ApplyByTiles(Delta delta, int64_t skip, std::span<uint16_t> weights) {
  for (const uint64_t unedited = 0; !weights.empty(); skip = 0) {
    std::vector<std::byte> block(delta.begin(), delta.begin() + DeltaBytes(delta, 1));
    const size_t count = std::min<size_t>(weights.size(), kDeltaBlock - skip);
    const Tile tile{reinterpret_cast<std::byte*>(weights.data()), block.data(),
                    static_cast<uint32_t>(2 * count), static_cast<uint32_t>(skip)};
    for (uint32_t thread = 0; thread < kTileThreads; ++thread) PatchShare(tile, &unedited, thread);
    delta = delta.subspan(block.size());
    weights = weights.subspan(count);
  }
}

class DeltaTest : public ForcedTest, public testing::WithParamInterface<std::string_view> {
 protected:
  DeltaTest() : ForcedTest(GetParam()) {}

  // So many of a hundred weights change, by a number of up to `bits` bits.
  void Draw(int64_t size, unsigned percent, unsigned bits) {
    before.resize(size);
    for (uint16_t& weight : before) weight = random_();
    after = before;
    for (uint16_t& weight : after) {
      const unsigned step = 1 + random_() % (1U << (1 + random_() % bits));
      if (random_() % 100 < percent) weight += random_() % 2 == 0 ? step : -step;
    }
  }

  // Of its exact size, so that a sanitizer sees a read past its end.
  std::vector<std::byte> Code(BlockKinds kinds = BlockKinds::kSmallest) {
    std::vector<std::byte> room(1 + MostDeltaBytes(std::ssize(before)));
    const int64_t bytes =
        EncodeDelta(before.data(), after.data(), std::ssize(before), &room[1], kinds);
    return {room.begin() + 1, room.begin() + 1 + bytes};
  }

  void ExpectLossless(BlockKinds kinds = BlockKinds::kSmallest) {
    const int64_t size = std::ssize(before);
    const std::vector<std::byte> delta = Code(kinds);
    ASSERT_TRUE(CheckDelta(delta, DeltaBlocks(size)));
    Weights differences(DeltaBlocks(size) * kDeltaBlock);
    for (int64_t i = 0; i < size; ++i) differences[i] = after[i] - before[i];
    ASSERT_EQ(ReadDifferences(delta, DeltaBlocks(size)), differences);

    const auto begin = static_cast<int64_t>(random_() % size);
    const auto end = static_cast<int64_t>(begin + 1 + random_() % (size - begin));
    for (const auto& [from, to] : {std::pair<int64_t, int64_t>(0, size), std::pair(begin, end)}) {
      Array weights(Dtype::kBf16, to - from, RandomOffset());
      auto* bits = static_cast<uint16_t*>(weights.data());
      std::copy(before.begin() + from, before.begin() + to, bits);
      Weights by_tiles(bits, bits + to - from);
      const Delta rest = Delta(delta).subspan(DeltaBytes(delta, from / kDeltaBlock));
      ApplyDelta(rest, from % kDeltaBlock, to - from, bits);
      ApplyByTiles(rest, from % kDeltaBlock, by_tiles);
      ASSERT_TRUE(std::ranges::equal(by_tiles, std::span(bits, to - from))) << from << ":" << to;
      ASSERT_TRUE(std::equal(bits, bits + to - from, after.begin() + from)) << from << ":" << to;
    }
  }

  Weights before;
  Weights after;
};

TEST_P(DeltaTest, AnyChangeComesBackInAnyRange) {
  for (const int64_t size : {1, 7, 8, 9, 4095, 4096, 4097, 3 * 4096 + 21}) {
    for (const unsigned percent : {0, 1, 5, 8, 9, 15, 60, 100}) {
      for (const unsigned bits : {1, 4, 16}) {
        SCOPED_TRACE(testing::Message() << size << " weights, " << percent << "%, " << bits);
        Draw(size, percent, bits);
        ASSERT_NO_FATAL_FAILURE(ExpectLossless());
        ASSERT_NO_FATAL_FAILURE(ExpectLossless(BlockKinds::kBitmapOnly));
      }
    }
  }
}

TEST_P(DeltaTest, EveryDifferenceComesBack) {
  Draw(1 << 16, 0, 1);
  for (size_t i = 0; i < after.size(); ++i) after[i] += i;
  ExpectLossless();
  EXPECT_LE(std::ssize(Code()), MostDeltaBytes(1 << 16));
}

TEST_P(DeltaTest, HasTheDocumentedBytes) {
  before = {5, 5, 5, 0};
  after = {5, 6, 305, 0xFFF8};
  std::vector<uint8_t> expected = {3, 0, 1, 0, 0b1110};
  expected.resize(516);
  expected.insert(expected.end(), {0x01, 0x18, 0x11, 0x11, 300 - 256, 1, 0, 0});
  EXPECT_TRUE(
      std::ranges::equal(Code(BlockKinds::kBitmapOnly), std::as_bytes(std::span(expected))));
  EXPECT_EQ(Code(), BytesOf({0x8003, 1, 0x11, 0x20, 0x38, 0, 300, 0}));
  after = before;
  EXPECT_EQ(Code(), std::vector<std::byte>(4));
  EXPECT_EQ(Code(BlockKinds::kBitmapOnly), std::vector<std::byte>(4));
}

TEST_P(DeltaTest, ABlockIsSparseExactlyWhenThatIsSmallerWhereverItsChangesLie) {
  for (const int64_t changed : {1, 2, 64, 65, 128, 129, 256, 257, 339, 340, 341, 342, 350}) {
    for (const int64_t stride : {1, 11, -1}) {
      SCOPED_TRACE(testing::Message() << changed << " changes, " << stride << " apart");
      Draw(kDeltaBlock, 0, 1);
      for (int64_t i = 0; i < changed; ++i) {
        after[(stride < 0 ? kDeltaBlock - 1 : 0) + i * stride] += i % 3 == 0 ? 0x8000 : 7;
      }
      ASSERT_NO_FATAL_FAILURE(ExpectLossless());
      const int64_t escapes = (changed + 2) / 3;
      const int64_t sparse = 4 + 2 * (changed + changed % 2 + escapes + escapes % 2);
      const std::vector<std::byte> bitmap = Code(BlockKinds::kBitmapOnly);
      EXPECT_EQ(std::ssize(Code()), std::min(sparse, std::ssize(bitmap)));
      EXPECT_EQ(Code() == bitmap, sparse >= std::ssize(bitmap));
    }
  }
}

TEST_P(DeltaTest, HasTheSameBytesAsOnEveryOtherInstructionSet) {
  for (const unsigned percent : {1, 5, 8, 9, 40}) {
    Draw(5 * kDeltaBlock + 77, percent, 6);
    ASSERT_TRUE(ForceInstructionSet(GetParam()));
    const std::vector<std::byte> own = Code();
    for (const std::string_view other : AvailableInstructionSets()) {
      ASSERT_TRUE(ForceInstructionSet(other));
      EXPECT_TRUE(Code() == own) << other << ", " << percent << "%";
    }
  }
}

TEST_P(DeltaTest, AMalformedSparseBlockIsRefused) {
  EXPECT_TRUE(CheckDelta(BytesOf({0x8002, 1, 0x0001, 0xFFF0, 9, 0}), 1));
  for (const auto& [flaw, pairs] : std::vector<std::pair<const char*, Weights>>{
           {"no change", {0x8000, 0}},
           {"one weight twice", {0x8002, 0, 0x0011, 0x0012}},
           {"out of order", {0x8002, 0, 0x0021, 0x0011}},
           {"an escape that is not counted", {0x8002, 0, 0x0001, 0xFFF0}},
           {"an escape that no entry uses", {0x8002, 1, 0x0001, 0xFFF1, 9, 0}},
           {"its escape cut off", {0x8002, 1, 0x0001, 0xFFF0}},
           {"its entries cut off", {0xFFFF, 0, 0x0001, 0x0011}},
           {"no padding", {0x8001, 0, 0x0001}}}) {
    EXPECT_FALSE(CheckDelta(BytesOf(pairs), 1)) << flaw;
    EXPECT_FALSE(ReadDifferences(BytesOf(pairs), 1)) << flaw;
  }
}

TEST_P(DeltaTest, DamageIsRefusedExactlyWhereTheReferenceRefusesIt) {
  int refused = 0;
  for (int trial = 0; trial < 600; ++trial) {
    Draw(kDeltaBlock + 50, trial < 300 ? 10 : 2, 6);
    std::vector<std::byte> delta = Code();
    delta[random_() % (trial % 3 == 0 ? 4 : delta.size())] ^= std::byte{1} << random_() % 8;
    if (trial % 10 == 0) delta.resize(random_() % (delta.size() + 8));
    const bool accepted = CheckDelta(delta, 2);
    ASSERT_EQ(accepted, ReadDifferences(delta, 2).has_value());
    refused += accepted ? 0 : 1;
  }
  EXPECT_GT(refused, 300);
}

INSTANTIATE_TEST_SUITE_P(, DeltaTest, testing::ValuesIn(AvailableInstructionSets()),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace farstep::kernels
