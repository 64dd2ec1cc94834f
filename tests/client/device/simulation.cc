#include "tests/client/device/simulation.h"

#include <cstdlib>

namespace farstep::client {
namespace {

class Checker final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override {
    setenv("CUDA_VISIBLE_DEVICES", "3,1", /*replace=*/1);
    SimulatedGpuSet("gpus", 4);
    SimulatedGpuSet("capacity", int64_t{1} << 30);
    SimulatedGpuSet("pin_limit", int64_t{1} << 30);
    // So that work which nobody waits for stays undone.
    SimulatedGpuSet("delay_us", 60'000'000);
    for (const char* name : {"calls_until_failure", "faults"}) SimulatedGpuSet(name, 0);
    TakeCounts();
  }

  void OnTestEnd(const testing::TestInfo&) override {
    for (const char* name :
         {"faults", "unfinished", "pinned_bytes", "driver.objects", "driver.pushed", "gpu0.bytes",
          "gpu0.holds", "gpu1.bytes", "gpu1.holds"}) {
      EXPECT_EQ(SimulatedGpuGet(name), 0) << name;
    }
  }
};

const bool kInstalled = (testing::UnitTest::GetInstance()->listeners().Append(new Checker), true);

int64_t Take(const char* name) {
  const int64_t count = SimulatedGpuGet(name);
  SimulatedGpuSet(name, 0);
  return count;
}

}  // namespace

Counts TakeCounts() {
  return {Take("driver.waits"), Take("driver.copies"), Take("driver.launches"),
          Take("driver.pageable_copies")};
}

INSTANTIATE_TEST_SUITE_P(, GpuTransportTest, testing::ValuesIn(kWires),
                         [](const auto& info) { return NameOf(info.param); });

}  // namespace farstep::client
