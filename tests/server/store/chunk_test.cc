#include "server/store/chunk.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/kernels.h"
#include "tests/kernels/support.h"
#include "tests/messages.h"
#include "tests/seeded.h"

namespace farstep::server {
namespace {

using kernels::Array;
using Values = std::vector<double>;

constexpr StateLayout kAdamLayout;
constexpr double kRate = 0.125;

// With beta1 at zero, Adam's first moment is the gradient that the update saw.
UpdateStep FirstStep() {
  auto options = FromText<v1::Group>("beta2: 0.999 eps: 1e-8 grad_scale: 1");
  options.set_lr(kRate);
  return {std::make_shared<v1::Group>(options)};
}

// A chunk between sentinels, with all masters at one.
class GuardedChunk {
 public:
  GuardedChunk(int64_t size, Dtype dtype, const StateLayout& layout = kAdamLayout)
      : state_(Dtype::kFp32, Chunk::StateBytes(layout, size) / 4),
        slot_(Dtype::kFp32, Chunk::SlotBytes(layout, size, dtype) / 4),
        extension_(Dtype::kFp32, Chunk::ExtensionBytes(layout, size, dtype) / 4),
        chunk_(layout, size, dtype, static_cast<std::byte*>(state_.data()),
               static_cast<std::byte*>(slot_.data())) {
    chunk_.Extend(static_cast<std::byte*>(extension_.data()));
    Write(v1::FIELD_MASTER, Values(size, 1));
  }

  Chunk* operator->() { return &chunk_; }
  Region Whole() const { return {.run = chunk_.size()}; }

  void Add(const Values& values, bool sum, Chunk::GradientVersion gradient_version = {},
           std::optional<Region> region = {}) {
    Feed(chunk_.dtype(), values, [&](PartReader& reader) {
      chunk_.AddGradient({region.value_or(Whole()), 0}, gradient_version, sum, reader);
    });
  }

  void Write(v1::Field field, const Values& values, std::optional<Region> region = {}) {
    Feed(WireDtype(field, chunk_.dtype()), values, [&](PartReader& reader) {
      chunk_.Write(field, {region.value_or(Whole()), 0}, reader);
    });
  }

  // Also checks that a view, if there is one, has the same bytes.
  Values Read(v1::Field field, std::optional<Region> region = {}) const {
    const Piece piece(region.value_or(Whole()), 0);
    Array read(WireDtype(field, chunk_.dtype()), piece.size);
    auto* bytes = static_cast<std::byte*>(read.data());
    chunk_.Read(field, piece, bytes);
    if (const auto view = chunk_.View(field, piece); !view.empty()) {
      EXPECT_TRUE(std::ranges::equal(view, std::span(bytes, piece.size * SizeOf(read.dtype()))));
    }
    Values values(piece.size);
    for (int64_t i = 0; i < piece.size; ++i) values[i] = read[i];
    return values;
  }

  Values GradientOfUpdate() {
    chunk_.Update(FirstStep());
    return Read(v1::FIELD_EXP_AVG);
  }

 private:
  // Splits the first element between two parts, as a network may.
  static void Feed(Dtype dtype, const Values& values,
                   const std::function<void(PartReader&)>& consume) {
    Array array(dtype, values);
    const std::span bytes(static_cast<const std::byte*>(array.data()),
                          values.size() * SizeOf(dtype));
    const ByteSpans parts = {bytes.first(1), bytes.subspan(1)};
    PartReader reader(parts);
    consume(reader);
    EXPECT_EQ(reader.remaining(), 0);
  }

  Array state_;
  Array slot_;
  Array extension_;
  Chunk chunk_;
};

TEST(ChunkTest, HoldsFourteenBytesPerParameterAndSixteenToSum) {
  EXPECT_EQ(Chunk::StateBytes(kAdamLayout, kChunkElements), 12 * kChunkElements);
  EXPECT_EQ(Chunk::SlotBytes(kAdamLayout, kChunkElements, Dtype::kBf16), 2 * kChunkElements);
  EXPECT_EQ(Chunk::ExtensionBytes(kAdamLayout, kChunkElements, Dtype::kBf16), 2 * kChunkElements);
  EXPECT_EQ(Chunk::SlotBytes(kAdamLayout, kChunkElements, Dtype::kFp32), 4 * kChunkElements);
  EXPECT_EQ(Chunk::ExtensionBytes(kAdamLayout, kChunkElements, Dtype::kFp32), 0);
}

TEST(ChunkTest, UpdatesIntoAnOpenTargetAndOtherwiseIntoItsSlot) {
  constexpr int64_t kSize = 70'001;
  for (const bool sum : {false, true}) {
    for (const bool open : {true, false}) {
      GuardedChunk chunk(kSize, Dtype::kBf16);
      Array weights(Dtype::kBf16, kSize, 1);
      const auto targets = std::make_shared<WeightTargets>(std::vector<WeightTargets::Target>{
          {0, 0, {static_cast<std::byte*>(weights.data()), 2 * kSize}}});
      chunk.Add(Values(kSize, 1), sum);
      chunk->OfferWeights(targets, 0);
      if (!open) targets->Close();
      chunk->Update(FirstStep());

      EXPECT_EQ(chunk->HoldsWeights(), !open);
      EXPECT_EQ(chunk.Read(v1::FIELD_WEIGHT), Values(kSize, 1 - kRate));
      EXPECT_EQ(weights.AllBits(),
                Array(Dtype::kBf16, Values(kSize, open ? 1 - kRate : 0)).AllBits());
      EXPECT_EQ(targets->Close()[0],
                open ? std::optional(kernels::Checksum(weights.data(), 2 * kSize)) : std::nullopt);
    }
  }
}

TEST(ChunkTest, PassesOverATargetOfAnotherSize) {
  GuardedChunk chunk(4, Dtype::kBf16);
  Array weights(Dtype::kBf16, 3);
  const auto targets = std::make_shared<WeightTargets>(
      std::vector<WeightTargets::Target>{{0, 0, {static_cast<std::byte*>(weights.data()), 6}}});
  chunk.Add(Values(4, 1), /*sum=*/false);
  chunk->OfferWeights(targets, 0);
  chunk->Update(FirstStep());
  EXPECT_TRUE(chunk->HoldsWeights());
  EXPECT_EQ(targets->Close()[0], std::nullopt);
}

TEST(ChunkTest, SumsInFp32WhatBf16WouldRoundAway) {
  GuardedChunk chunk(3, Dtype::kBf16);
  chunk.Add(Values(3, 256), /*sum=*/false);
  for (int i = 0; i < 8; ++i) chunk.Add(Values(3, 1), /*sum=*/true);
  EXPECT_EQ(chunk->SumOfSquares({}), 3 * 264 * 264);
  EXPECT_EQ(chunk.GradientOfUpdate(), Values(3, 264));
}

TEST(ChunkTest, SumsAndUpdatesAtEverySizeWhicheverContributionIsMarked) {
  Seeded random;
  for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32}) {
    for (const int64_t size : {1, 2, 3, 15, 16, 17, 31, 33, 63, 129, 1001, 4097}) {
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << " " << size);
      for (const int unmarked : {0, 1, 2}) {
        GuardedChunk chunk(size, dtype);
        Values total(size);
        for (int contribution = 0; contribution < 2; ++contribution) {
          Values values(size);
          for (int64_t i = 0; i < size; ++i) total[i] += values[i] = random.Between(-20, 20);
          chunk.Add(values, /*sum=*/contribution != unmarked);
        }
        EXPECT_EQ(chunk->SumOfSquares({}),
                  std::inner_product(total.begin(), total.end(), total.begin(), 0.0));
        ASSERT_EQ(chunk.GradientOfUpdate(), total);
        EXPECT_FALSE(chunk->View(v1::FIELD_WEIGHT, {chunk.Whole(), 0}).empty());
        const Values weights = chunk.Read(v1::FIELD_WEIGHT);
        for (int64_t i = 0; i < size; ++i) {
          ASSERT_NEAR(weights[i], total[i] == 0 ? 1 : 1 - std::copysign(kRate, total[i]), 1e-6);
        }
      }
    }
  }
}

TEST(ChunkTest, InterleavedShardsCompleteEachOther) {
  GuardedChunk chunk(6, Dtype::kBf16);
  const Region left{.offset = 0, .run = 2, .stride = 3, .count = 2};
  const Region right{.offset = 2, .run = 1, .stride = 3, .count = 2};
  chunk.Add({3, 6}, /*sum=*/false, {}, right);
  EXPECT_EQ(chunk->SumOfSquares({}), std::nullopt);
  EXPECT_FALSE(chunk->HasRoomFor({chunk.Whole(), 0}, {}, /*sum=*/false));
  EXPECT_TRUE(chunk->HasRoomFor({left, 0}, {}, /*sum=*/false));
  chunk.Add({1, 2, 4, 5}, /*sum=*/false, {}, left);
  EXPECT_EQ(chunk->SumOfSquares({}), 91);
  EXPECT_EQ(chunk.GradientOfUpdate(), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(chunk.Read(v1::FIELD_EXP_AVG, left), (Values{1, 2, 4, 5}));
}

TEST(ChunkTest, ASumThatBeginsBeforeTheOtherShardDoesNotSeeTheOldWeights) {
  GuardedChunk chunk(5, Dtype::kBf16);
  chunk.Add(Values(5, 1), /*sum=*/false);
  chunk->Update(FirstStep());
  const Chunk::GradientVersion next{.attempt = 1};
  for (const Region& shard : {Region{.run = 3}, Region{.offset = 3, .run = 2}}) {
    chunk.Add(Values(shard.run, 2), /*sum=*/false, next, shard);
    chunk.Add(Values(shard.run, 5), /*sum=*/true, next, shard);
  }
  EXPECT_EQ(chunk.GradientOfUpdate(), Values(5, 7));
}

TEST(ChunkTest, KeepsOnlyTheHighestGenerationInEitherOrder) {
  GuardedChunk chunk(3, Dtype::kFp16);
  chunk.Add(Values(3, 100), /*sum=*/true, {.generation = 0});
  EXPECT_EQ(chunk->SumOfSquares({.generation = 1}), std::nullopt);
  chunk.Add(Values(3, 1), /*sum=*/true, {.generation = 2});
  chunk.Add(Values(3, 100), /*sum=*/true, {.generation = 1});
  chunk.Add(Values(3, 1), /*sum=*/true, {.generation = 2});
  EXPECT_EQ(chunk->SumOfSquares({.generation = 2}), 12);
  EXPECT_EQ(chunk.GradientOfUpdate(), Values(3, 2));
}

TEST(ChunkTest, AnAbandonedGradientIsNoPartOfTheNextAttempt) {
  GuardedChunk chunk(3, Dtype::kBf16);
  chunk.Add(Values(3, 100), /*sum=*/true, {.attempt = 0, .generation = 5});
  EXPECT_EQ(chunk->SumOfSquares({.attempt = 1}), std::nullopt);
  chunk.Add(Values(3, 1), /*sum=*/true, {.attempt = 1});
  EXPECT_EQ(chunk.GradientOfUpdate(), Values(3, 1));
}

TEST(ChunkTest, WeightsStayReadableWhileTheSlotHoldsAGradient) {
  GuardedChunk chunk(3, Dtype::kBf16);
  chunk.Add(Values(3, 1), /*sum=*/false);
  chunk->Update(FirstStep());
  chunk.Add(Values(3, 9), /*sum=*/false, {.attempt = 1});
  EXPECT_EQ(chunk.Read(v1::FIELD_WEIGHT), Values(3, 0.875));
}

TEST(ChunkTest, WritingMastersOutdatesTheCachedWeights) {
  GuardedChunk chunk(2, Dtype::kBf16);
  chunk.Add(Values(2, 1), /*sum=*/false);
  chunk->Update(FirstStep());
  chunk.Write(v1::FIELD_MASTER, {5}, Region{.offset = 1, .run = 1});
  EXPECT_EQ(chunk.Read(v1::FIELD_WEIGHT), (Values{0.875, 5}));
}

TEST(ChunkTest, AnEditReplacesOnlyTheMastersThatDifferAndKeepsTheGradient) {
  GuardedChunk chunk(2, Dtype::kBf16);
  constexpr double kNearOne = 1 + 0x1p-12;
  chunk.Write(v1::FIELD_MASTER, Values(2, kNearOne));
  chunk.Add({3, 4}, /*sum=*/false);
  chunk.Write(v1::FIELD_WEIGHT, {1, 5});
  EXPECT_EQ(chunk.Read(v1::FIELD_MASTER), (Values{kNearOne, 5}));
  EXPECT_EQ(chunk.GradientOfUpdate(), (Values{3, 4}));
}

}  // namespace
}  // namespace farstep::server
