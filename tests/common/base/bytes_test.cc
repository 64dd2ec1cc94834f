#include "common/base/bytes.h"

#include <gtest/gtest.h>

#include <limits>

namespace farstep {
namespace {

TEST(FormatBytesTest, SmallSizesAreExact) {
  EXPECT_EQ(FormatBytes(0), "0 B");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
}

TEST(FormatBytesTest, LargerSizesHaveOneDecimal) {
  EXPECT_EQ(FormatBytes(1024), "1.0 KiB");
  EXPECT_EQ(FormatBytes(1'400'000'000), "1.3 GiB");
  EXPECT_EQ(FormatBytes(-1536), "-1.5 KiB");
}

TEST(FormatBytesTest, RoundingCarriesIntoTheNextUnit) {
  EXPECT_EQ(FormatBytes((1 << 20) - 1), "1.0 MiB");
  EXPECT_EQ(FormatBytes((1 << 20) - 100), "1023.9 KiB");
}

TEST(FormatBytesTest, CoversTheWholeRange) {
  EXPECT_EQ(FormatBytes(std::numeric_limits<int64_t>::max()), "8.0 EiB");
  EXPECT_EQ(FormatBytes(std::numeric_limits<int64_t>::min()), "-8.0 EiB");
}

}  // namespace
}  // namespace farstep
