#include "kernels/random_bits.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <set>

namespace farstep::kernels {
namespace {

// Pairs of four bits each, from `shift` on, should fill 256 cells evenly.
void ExpectIndependent(const std::function<std::array<uint32_t, 2>(uint32_t)>& pair) {
  constexpr int kDraws = 1 << 16;
  constexpr double kExpected = kDraws / 256.0;
  for (const int shift : {0, 12, 28}) {
    std::array<int, 256> cells{};
    for (uint32_t i = 0; i < kDraws; ++i) {
      const auto [first, second] = pair(i);
      ++cells[(first >> shift & 15) << 4 | (second >> shift & 15)];
    }
    double chi_squared = 0;
    for (const int count : cells) chi_squared += std::pow(count - kExpected, 2) / kExpected;
    EXPECT_NEAR(chi_squared, 255, 5 * std::sqrt(2 * 255.0)) << "from bit " << shift;
  }
}

TEST(RandomBitsTest, NeighbouringCountersAreIndependent) {
  for (const uint32_t distance : {1, 2, 16, 32, 768, 4096}) {
    SCOPED_TRACE(distance);
    ExpectIndependent([&](uint32_t i) {
      const uint32_t counter = i / distance * 2 * distance + i % distance;
      return std::array{RandomBits(KeyOf("w"), counter),
                        RandomBits(KeyOf("w"), counter + distance)};
    });
  }
}

TEST(RandomBitsTest, NeighbouringKeysAreIndependent) {
  const auto bits = [](uint64_t step, uint32_t counter) {
    return RandomBits(ExtendKey(KeyOf("w"), step), counter);
  };
  ExpectIndependent([&](uint32_t i) { return std::array{bits(0, i), bits(1, i)}; });
  ExpectIndependent([&](uint32_t i) { return std::array{bits(2 * i, 7), bits(2 * i + 1, 7)}; });
}

TEST(RandomBitsTest, AKeyTellsItsValuesAndTheirOrderApart) {
  std::set<uint64_t> keys;
  for (const char* name : {"", "ab", "ba"}) {
    for (uint64_t i = 0; i < 2500; ++i) {
      keys.insert(ExtendKey(ExtendKey(KeyOf(name), i / 50), i % 50));
    }
  }
  EXPECT_EQ(keys.size(), 3 * 2500);
}

}  // namespace
}  // namespace farstep::kernels
