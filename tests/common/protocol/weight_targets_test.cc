#include "common/protocol/weight_targets.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <future>
#include <thread>

namespace farstep {
namespace {

using testing::ElementsAre;

class WeightTargetsTest : public testing::Test {
 protected:
  WeightTargetsTest() {
    targets_.Accept();
    targets_.Accept();
  }

  static uint64_t WriteSeven(std::byte* weights) {
    *weights = std::byte{7};
    return 70;
  }

  std::array<std::byte, 2> memory_{};
  WeightTargets targets_{{{0, 0, {memory_.data(), 1}}, {0, 1, {&memory_[1], 1}}}};
};

TEST_F(WeightTargetsTest, NothingIsWrittenOnceTheyAreClosed) {
  EXPECT_TRUE(targets_.Fill(1, WriteSeven));
  EXPECT_THAT(targets_.Close(), ElementsAre(std::nullopt, 70));
  EXPECT_FALSE(targets_.Fill(0, WriteSeven));
  EXPECT_THAT(memory_, ElementsAre(std::byte{0}, std::byte{7}));
}

TEST_F(WeightTargetsTest, ClosingWaitsForAWriteThatHasBegun) {
  std::promise<void> begun;
  const std::jthread server([&] {
    targets_.Fill(0, [&](std::byte* weights) {
      begun.set_value();
      // Returns once Close has begun, if that comes soon enough, and otherwise a little later.
      targets_.AwaitFilled([] { return false; });
      return WriteSeven(weights);
    });
  });
  begun.get_future().wait();
  EXPECT_THAT(targets_.Close(), ElementsAre(70, std::nullopt));
  EXPECT_EQ(memory_[0], std::byte{7});
}

TEST_F(WeightTargetsTest, TheWaitEndsIfAnUpdateIsHeldBack) {
  targets_.Fill(0, WriteSeven);
  targets_.AwaitFilled([] { return false; });
  EXPECT_THAT(targets_.Close(), ElementsAre(70, std::nullopt));
}

}  // namespace
}  // namespace farstep
