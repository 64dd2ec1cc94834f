#include "common/protocol/placement.h"

#include <gtest/gtest.h>

namespace farstep {
namespace {

using Loads = std::vector<int64_t>;

Loads AfterDealing(ChunkPlacer placer, int chunks, int64_t bytes) {
  for (int chunk = 0; chunk < chunks; ++chunk) placer.Deal(bytes);
  return placer.loads();
}

TEST(ChunkPlacerTest, NeighboursGoToDifferentPlaces) {
  ChunkPlacer placer({100, 100, 100}, {0, 0, 0});
  for (int chunk = 0; chunk < 30; ++chunk) EXPECT_EQ(placer.Deal(1), chunk % 3);
}

TEST(ChunkPlacerTest, LoadsFollowCapacities) {
  EXPECT_EQ(AfterDealing({{1000, 2000, 5000}, {0, 0, 0}}, 80, 10), (Loads{100, 200, 500}));
}

TEST(ChunkPlacerTest, WhatFitsInTotalFitsEverywhere) {
  EXPECT_EQ(AfterDealing({{30, 70, 10}, {0, 0, 0}}, 11, 10), (Loads{30, 70, 10}));
}

TEST(ChunkPlacerTest, EarlierLoadsAreEvenedOut) {
  EXPECT_EQ(AfterDealing({{100, 100}, {40, 0}}, 6, 10), (Loads{50, 50}));
}

TEST(ChunkPlacerTest, APlaceWithoutCapacityGetsNothing) {
  EXPECT_EQ(AfterDealing({{0, 100}, {0, 0}}, 10, 10), (Loads{0, 100}));
}

TEST(ChunkPlacerTest, CountsTerabytes) {
  constexpr int64_t kTiB = int64_t{1} << 40;
  EXPECT_EQ(AfterDealing({{4 * kTiB, 12 * kTiB}, {0, 0}}, 8, kTiB), (Loads{2 * kTiB, 6 * kTiB}));
}

TEST(RedealTest, ANewcomerGetsItsShareFromAllOverTheModelAndNothingElseMoves) {
  std::vector<Placed> chunks(1200);
  for (int i = 0; i < 1200; ++i) chunks[i] = {10, i % 2};
  Redeal(chunks, {100'000, 100'000, 200'000}, /*level=*/true);
  for (int layer = 0; layer < 1200; layer += 100) {
    int moved = 0;
    for (int i = layer; i < layer + 100; ++i) {
      EXPECT_TRUE(chunks[i].place == i % 2 || chunks[i].place == 2) << i;
      moved += chunks[i].place == 2;
    }
    EXPECT_NEAR(moved, 50, 2);
  }
}

}  // namespace
}  // namespace farstep
