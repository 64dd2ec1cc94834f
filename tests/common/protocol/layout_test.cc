#include "common/protocol/layout.h"

#include <limits>
#include <vector>

#include "common/protocol/limits.h"
#include "tests/messages.h"
#include "tests/seeded.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

absl::StatusOr<int64_t> Count(const std::string& shape) {
  return CountElements(FromText<v1::Tensor>("name: 'w' dtype: DTYPE_BF16 shape: " + shape));
}

std::vector<int64_t> Enumerate(const Region& region) {
  std::vector<int64_t> positions;
  for (int64_t row = 0; row < region.count; ++row) {
    for (int64_t i = 0; i < region.run; ++i) {
      positions.push_back(region.offset + row * region.stride + i);
    }
  }
  return positions;
}

// The position in the tensor of each element of the region's buffer, according to its pieces.
std::vector<int64_t> ThroughPieces(const Region& region, int64_t first_chunk, int64_t end_chunk) {
  std::vector<int64_t> positions;
  for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const Piece piece(region, chunk);
    EXPECT_EQ(piece.begin, std::ssize(positions));
    int runs = 0;
    piece.ForEachRun([&](int64_t offset, int64_t done, int64_t length) {
      ++runs;
      EXPECT_EQ(piece.begin + done, std::ssize(positions));
      EXPECT_TRUE(offset >= 0 && length > 0 && offset + length <= kChunkElements);
      for (int64_t i = 0; i < length; ++i) positions.push_back(chunk * kChunkElements + offset + i);
    });
    EXPECT_EQ(piece.begin + piece.size, std::ssize(positions));
    EXPECT_EQ(piece.contiguous(), runs <= 1);
  }
  return positions;
}

TEST(LayoutTest, CountsScalarsAndEmptyTensors) {
  EXPECT_EQ(Count("[]").value(), 1);
  EXPECT_EQ(Count("[3, 0]").value(), 0);
  EXPECT_EQ(Count("[768, 3072]").value(), 768 * 3072);
  EXPECT_EQ(Count("[65536, 131072]").value(), int64_t{1} << 33);
}

TEST(LayoutTest, RefusesShapesThatAreNegativeOrOverflow) {
  EXPECT_FAILS(Count("[-1]"), kInvalidArgument, "'w' is bf16[-1]");
  EXPECT_FAILS(Count("[-2, -2]"), kInvalidArgument, "a shape must give");
  EXPECT_FAILS(Count("[4294967296, 4294967296]"), kInvalidArgument, "a shape must give");
  EXPECT_FAILS(Count("[1099511627777]"), kInvalidArgument, "a shape must give");
}

TEST(LayoutTest, RefusesBadNamesDtypesAndTooManyDimensions) {
  EXPECT_FAILS(CountElements(FromText<v1::Tensor>("name: 'w'")), kInvalidArgument, "dtype");
  auto tensor = FromText<v1::Tensor>("dtype: DTYPE_FP32");
  EXPECT_FAILS(CountElements(tensor), kInvalidArgument, "name");
  tensor.set_name(std::string(kMaxNameBytes + 1, 'w'));
  EXPECT_FAILS(CountElements(tensor), kInvalidArgument, "name");
  tensor.mutable_name()->pop_back();
  tensor.mutable_shape()->Resize(kMaxDimensions, 1);
  EXPECT_OK(CountElements(tensor));
  tensor.add_shape(1);
  EXPECT_FAILS(CountElements(tensor), kInvalidArgument, "33 dimensions");
}

TEST(LayoutTest, OnlyTheLastChunkIsShort) {
  EXPECT_EQ(ChunkCount(0), 0);
  EXPECT_EQ(ChunkCount(kChunkElements), 1);
  constexpr int64_t kElements = (int64_t{1} << 32) + 17;
  ASSERT_EQ(ChunkCount(kElements), 16385);
  EXPECT_EQ(ChunkSize(kElements, 16383), kChunkElements);
  EXPECT_EQ(ChunkSize(kElements, 16384), 17);
}

TEST(LayoutTest, AWholeTensorKeepsItsOffsetsPast32Bits) {
  const Region whole{.run = (int64_t{1} << 33) + 5};
  for (const int bits : {31, 32, 33}) {
    const int64_t position = int64_t{1} << bits;
    const Piece piece(whole, position / kChunkElements);
    EXPECT_EQ(piece.begin, position);
    EXPECT_EQ(piece.size, bits == 33 ? 5 : kChunkElements);
  }
}

TEST(LayoutTest, RunsKeepTheirPlacesAcross32BitBoundaries) {
  for (const int bits : {31, 32}) {
    const int64_t boundary = int64_t{1} << bits;
    const Region region{.offset = boundary - 1003, .run = 7, .stride = 100, .count = 30};
    ASSERT_OK(CheckRegion(region, 2 * boundary));
    const int64_t chunk = boundary / kChunkElements;
    EXPECT_EQ(ThroughPieces(region, chunk - 1, chunk + 1), Enumerate(region));
  }
}

TEST(LayoutTest, AColumnShardKeepsItsBufferOffsetsPast32Bits) {
  // The right half of a matrix whose rows are one chunk each.
  constexpr int64_t kHalf = kChunkElements / 2;
  const Region region{.offset = kHalf, .run = kHalf, .stride = kChunkElements, .count = 1 << 16};
  const Piece last(region, region.count - 1);
  EXPECT_EQ(last.begin, (int64_t{1} << 33) - kHalf);
  EXPECT_EQ(last.size, kHalf);
}

TEST(LayoutTest, PiecesCoverRandomRegionsExactly) {
  Seeded random;
  constexpr int64_t kElements = 3 * kChunkElements + 11;
  for (int trial = 0; trial < 100; ++trial) {
    Region region{.offset = random.Between(0, kElements / 2),
                  .run = random.Between(1, int64_t{1} << random.Between(0, 18))};
    region.stride = region.run + random.Between(0, (int64_t{1} << random.Between(0, 19)) - 1);
    region.count = random.Between(1, (kElements - region.offset - region.run) / region.stride + 1);
    ASSERT_OK(CheckRegion(region, kElements));
    ASSERT_TRUE(ThroughPieces(region, 0, ChunkCount(kElements)) == Enumerate(region))
        << region.count << " runs of " << region.run << " from " << region.offset << ", "
        << region.stride << " apart";
  }
}

TEST(LayoutTest, AcceptsExactlyTheRegionsThatAscendWithinTheTensor) {
  constexpr int64_t kElements = 9;
  for (int code = 0; code < 12 * 10 * 12 * 10; ++code) {
    const Region region{.offset = code % 12 - 1,
                        .run = code / 12 % 10 + 1,
                        .stride = code / 120 % 12 - 1,
                        .count = code / 1440 + 1};
    const std::vector<int64_t> positions = Enumerate(region);
    const bool valid =
        positions.front() >= 0 && positions.back() < kElements &&
        std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end();
    ASSERT_EQ(CheckRegion(region, kElements).ok(), valid) << code;
  }
}

TEST(LayoutTest, RefusesRegionsWhoseArithmeticWouldOverflow) {
  for (const Region& region :
       {Region{kHuge, 1, 1, 1}, Region{0, kHuge, kHuge, 2}, Region{0, 1, kHuge, 3},
        Region{0, 2, 2, kHuge}, Region{0, 1, 1, -1}}) {
    EXPECT_FAILS(CheckRegion(region, 100), kInvalidArgument, "do not fit in 100 elements");
  }
}

TEST(LayoutTest, AnEmptyShardHasEmptyPieces) {
  for (const Region& region : {Region{.offset = 10, .run = 0}, Region{.run = 5, .count = 0}}) {
    ASSERT_OK(CheckRegion(region, 10));
    EXPECT_TRUE(ThroughPieces(region, 0, 1).empty());
  }
}

}  // namespace
}  // namespace farstep
