// The suites that run on a real GPU too.

#include <dlfcn.h>
#include <gmock/gmock.h>

#include "client/device/device.h"
#include "tests/client/device/rig.h"

namespace farstep::client {
namespace {

TEST(NoDriverTest, AHostWithoutOneIsToldSo) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "this host has a CUDA driver";
  EXPECT_THAT(OpenCudaDevice(0).status().ToString(),
              testing::ContainsRegex("cuda:0 .*this host has no CUDA driver"));
}

// The host may have no UCX.
INSTANTIATE_TEST_SUITE_P(, GpuTransportTest,
                         testing::Values(Wire::kInProcess, Wire::kGrpc, Wire::kShm),
                         [](const auto& info) { return NameOf(info.param); });

}  // namespace
}  // namespace farstep::client
