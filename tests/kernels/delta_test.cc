#include "kernels/cpu/delta.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cpu/kernels.h"
#include "tests/kernels/delta_reference.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

using Weights = std::vector<uint16_t>;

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
  std::vector<std::byte> Code() {
    std::vector<std::byte> room(1 + MostDeltaBytes(std::ssize(before)));
    const int64_t bytes = EncodeDelta(before.data(), after.data(), std::ssize(before), &room[1]);
    return {room.begin() + 1, room.begin() + 1 + bytes};
  }

  void ExpectLossless() {
    const int64_t size = std::ssize(before);
    const std::vector<std::byte> delta = Code();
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
      ApplyDelta(Delta(delta).subspan(DeltaBytes(delta, from / kDeltaBlock)), from % kDeltaBlock,
                 to - from, bits);
      ASSERT_TRUE(std::equal(bits, bits + to - from, after.begin() + from)) << from << ":" << to;
    }
  }

  Weights before;
  Weights after;
};

TEST_P(DeltaTest, AnyChangeComesBackInAnyRange) {
  for (const int64_t size : {1, 7, 8, 9, 4095, 4096, 4097, 3 * 4096 + 21}) {
    for (const unsigned percent : {0, 1, 15, 60, 100}) {
      for (const unsigned bits : {1, 4, 16}) {
        SCOPED_TRACE(testing::Message() << size << " weights, " << percent << "%, " << bits);
        Draw(size, percent, bits);
        ASSERT_NO_FATAL_FAILURE(ExpectLossless());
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
  EXPECT_TRUE(std::ranges::equal(Code(), std::as_bytes(std::span(expected))));
  after = before;
  EXPECT_EQ(Code(), std::vector<std::byte>(4));
}

TEST_P(DeltaTest, DamageIsRefusedExactlyWhereTheReferenceRefusesIt) {
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Draw(kDeltaBlock + 50, 10, 6);
    std::vector<std::byte> delta = Code();
    delta[random_() % (trial % 3 == 0 ? 4 : delta.size())] ^= std::byte{1} << random_() % 8;
    if (trial % 10 == 0) delta.resize(random_() % (delta.size() + 8));
    const bool accepted = CheckDelta(delta, 2);
    ASSERT_EQ(accepted, ReadDifferences(delta, 2).has_value());
    refused += accepted ? 0 : 1;
  }
  EXPECT_GT(refused, 150);
}

INSTANTIATE_TEST_SUITE_P(, DeltaTest, testing::ValuesIn(AvailableInstructionSets()),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace farstep::kernels
