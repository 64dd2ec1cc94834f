#include "kernels/checksum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "farstep/dtype.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

// Trainers and servers of different builds compare checksums, so the function must not drift.
static_assert(ChecksumTerm(0x0123456789abcdef, 1000) == 0x867ffaa84bf4100c);

using Weights = std::vector<uint16_t>;

uint64_t ChecksumOf(const Weights& weights) {
  return Checksum(weights.data(), std::ssize(weights) * 2);
}

bool AllDiffer(std::vector<uint64_t> sums) {
  std::ranges::sort(sums);
  return std::ranges::adjacent_find(sums) == sums.end();
}

class ChecksumTest : public ForcedTest, public testing::WithParamInterface<std::string_view> {
 protected:
  ChecksumTest() : ForcedTest(GetParam()) {}

  Weights RandomWeights(int64_t size) {
    Weights weights;
    for (const double value : RandomValues(size, -8, 0)) {
      weights.push_back(Encode(value, Dtype::kBf16));
    }
    return weights;
  }
};

TEST_P(ChecksumTest, IsTheSumOfTermsAtEveryLengthAndAlignment) {
  for (const int64_t size : TestLengths()) {
    const int64_t offset = RandomOffset();
    std::vector<uint8_t> bytes(offset + size + 64);
    for (uint8_t& byte : bytes) byte = random_();
    std::vector<uint64_t> words((size + 7) / 8);
    for (int64_t i = 0; i < size; ++i) words[i / 8] |= uint64_t{bytes[offset + i]} << (i % 8 * 8);
    uint64_t expected = 0;
    for (uint64_t i = 0; i < words.size(); ++i) expected += ChecksumTerm(words[i], i);
    ASSERT_EQ(Checksum(bytes.data() + offset, size), expected) << size << " bytes";
    const int64_t cut = size / 24 * 8;
    ASSERT_EQ(Checksum(&bytes[offset], cut) + Checksum(&bytes[offset + cut], size - cut, cut),
              expected)
        << size << " bytes in two parts";
  }
}

TEST_P(ChecksumTest, NoticesEveryFlippedBit) {
  for (Weights weights : {RandomWeights(203), Weights(203, 0), Weights(203, 0xffff)}) {
    std::vector<uint64_t> sums = {ChecksumOf(weights)};
    for (uint16_t& weight : weights) {
      for (int bit = 0; bit < 16; ++bit) {
        weight ^= 1 << bit;
        sums.push_back(ChecksumOf(weights));
        weight ^= 1 << bit;
      }
    }
    EXPECT_TRUE(AllDiffer(sums));
  }
}

TEST_P(ChecksumTest, NoticesSwappedRows) {
  constexpr int64_t kRows = 24;
  for (const int64_t width : {2, 4, 7, 32, 256}) {
    Weights weights = RandomWeights(kRows * width);
    const uint64_t before = ChecksumOf(weights);
    for (int64_t a = 0; a < kRows; ++a) {
      for (int64_t b = 0; b < a; ++b) {
        Weights swapped = weights;
        std::swap_ranges(&swapped[a * width], &swapped[a * width] + width, &swapped[b * width]);
        ASSERT_NE(ChecksumOf(swapped), before) << "rows " << a << " and " << b << " of " << width;
      }
    }
  }
}

// All hold the same values, a single bit each, at positions with the same sum.
TEST_P(ChecksumTest, TellsPermutationMatricesApart) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kWordWidth = 4;
  std::vector<int64_t> columns(kRows);
  std::iota(columns.begin(), columns.end(), 0);
  std::vector<uint64_t> sums;
  do {
    Weights weights(kRows * kRows * kWordWidth);
    for (int64_t row = 0; row < kRows; ++row) {
      weights[(row * kRows + columns[row]) * kWordWidth] = Encode(2, Dtype::kBf16);
    }
    sums.push_back(ChecksumOf(weights));
  } while (std::next_permutation(columns.begin(), columns.end()));
  EXPECT_TRUE(AllDiffer(sums));
}

TEST_P(ChecksumTest, NoticesThatEverySignFlipped) {
  for (const int64_t size : {2, 8, 64, 4096, 1 << 18}) {
    for (Weights weights : {RandomWeights(size), Weights(size, 0), Weights(size, 0x3f80)}) {
      const uint64_t before = ChecksumOf(weights);
      // First as fp32, whose signs are in every second half, and then as 16-bit values.
      for (int64_t i = 1; i < size; i += 2) weights[i] ^= 0x8000;
      const uint64_t as_fp32 = ChecksumOf(weights);
      for (int64_t i = 0; i < size; i += 2) weights[i] ^= 0x8000;
      EXPECT_TRUE(AllDiffer({before, as_fp32, ChecksumOf(weights)})) << size << " elements";
    }
  }
}

TEST_P(ChecksumTest, TellsEveryConstantFillApart) {
  Weights weights(64);
  std::vector<uint64_t> sums;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    std::ranges::fill(weights, bits);
    sums.push_back(ChecksumOf(weights));
  }
  EXPECT_TRUE(AllDiffer(sums));
}

INSTANTIATE_TEST_SUITE_P(, ChecksumTest, testing::ValuesIn(AvailableInstructionSets()),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace farstep::kernels
