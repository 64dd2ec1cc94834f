#include <gtest/gtest.h>

#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

using StreamCopyTest = KernelTest;

TEST_P(StreamCopyTest, CopiesEveryLengthAtAnyAlignment) {
  for (const int64_t size : TestLengths()) {
    Array from(dtype(), RandomValues(size, -8, 8), RandomOffset());
    Array to(dtype(), size, RandomOffset());
    StreamCopy(from.data(), size * SizeOf(dtype()), to.data());
    ASSERT_EQ(to.AllBits(), from.AllBits()) << size << " elements";
  }
}

TEST_P(StreamCopyTest, SumsAndChecksumsOnTheWayAreThoseOfSeparatePasses) {
  for (const int64_t size : TestLengths()) {
    for (const int64_t offset : {int64_t{0}, RandomOffset()}) {
      // The smallest values take the sum's second pass, in fp64.
      Array from(dtype(), RandomValues(size, size % 3 == 0 ? -80 : -8, size % 3 == 0 ? -70 : 8),
                 RandomOffset());
      const int64_t bytes = size * SizeOf(dtype());
      Array summed(dtype(), size, offset);
      ASSERT_EQ(StreamCopyAndSumSquares(from.data(), dtype(), size, summed.data()),
                SumOfSquares(from.data(), dtype(), size));
      ASSERT_EQ(summed.AllBits(), from.AllBits()) << size << " elements";
      Array checked(dtype(), size, offset);
      ASSERT_EQ(StreamCopyAndChecksum(from.data(), bytes, checked.data()),
                Checksum(from.data(), bytes));
      ASSERT_EQ(checked.AllBits(), from.AllBits()) << size << " elements";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, StreamCopyTest, testing::ValuesIn(KernelParams()), KernelParamName);

}  // namespace
}  // namespace farstep::kernels
