// How client/device/cuda.cc uses the driver, and what follows when that fails.

#include <gmock/gmock.h>

#include <cmath>

#include "client/device/staging_pool.h"
#include "tests/client/device/simulation.h"

namespace farstep::client {
namespace {

using DriverTest = RigTest;

// Runs `work` with the driver's nth call failing. False if it made fewer.
bool FailsAtCall(int call, const std::function<void()>& work) {
  SimulatedGpuSet("calls_until_failure", call);
  work();
  const bool fired = SimulatedGpuGet("calls_until_failure") <= 0;
  SimulatedGpuSet("calls_until_failure", 0);
  return fired;
}

TEST_F(DriverTest, OnlyTheTensorsGpuGetsAContext) {
  std::byte* memory = rig.Allocate(16, /*gpu=*/1);
  rig.Put(memory, BytesOf<float>({1, 1, 1, 1}));
  SimulatedGpuSet("gpu0.context", 0);
  const auto job = OpenJob();
  ASSERT_OK(job->ReserveGpu(1));
  ASSERT_OK(job->Add({{"w", {4}, Dtype::kFp32}}));
  ASSERT_OK(job->Step({{{0, 0, memory, memory, Gpu{1}}}}, step_options));
  EXPECT_EQ(SimulatedGpuGet("gpu1.holds"), 1);
  EXPECT_EQ(SimulatedGpuGet("gpu0.context"), 0);
}

TEST_F(DriverTest, MemoryOfAnotherGpuIsRefused) {
  const auto job = OpenWithTensor(4);
  const Buffer buffer{0, rig.Allocate(16, /*gpu=*/1), std::nullopt, Gpu{0}};
  EXPECT_FAILS(job->Push({&buffer, 1}, /*sum=*/false).Wait(), kInvalidArgument,
               "said to be on cuda:0 (physical GPU 3), but is on cuda:1");
}

TEST_F(DriverTest, AGpuThatIsNotVisibleIsNamed) {
  EXPECT_FAILS(OpenJob()->ReserveGpu(2), kFailedPrecondition,
               "cuda:2 (not in CUDA_VISIBLE_DEVICES='3,1'): cuDeviceGet failed");
}

TEST_F(DriverTest, AReservationThatFailsAnywhereLeavesNothingBehind) {
  Pins pins(/*enabled=*/false);
  absl::Status status;
  const auto reserve = [&] {
    status = StagingPool::Reserve(OpenCudaDevice(0).value(), {1, 1}, pins).status();
  };
  int call = 1;
  for (; FailsAtCall(call, reserve); ++call) {
    EXPECT_FAILS(status, kFailedPrecondition, "cuda:0 (physical GPU 3): cu") << call;
    for (const char* name : {"gpu0.bytes", "gpu0.holds", "driver.objects"}) {
      EXPECT_EQ(SimulatedGpuGet(name), 0) << name << " after call " << call;
    }
  }
  EXPECT_OK(status);
  EXPECT_GT(call, 10);
}

class DriverFailureTest : public RigTest, public testing::WithParamInterface<Wire> {};
INSTANTIATE_TEST_SUITE_P(, DriverFailureTest,
                         testing::Values(Wire::kInProcess, Wire::kGrpc, Wire::kShm, Wire::kUcxTcp),
                         [](const auto& info) { return NameOf(info.param); });

TEST_P(DriverFailureTest, AnyFailureIsReportedOnceTheGpuHasLetGoAndTheJobGoesOn) {
  constexpr int64_t kSize = 16;
  const Cluster cluster(GetParam(), 1);
  // One tensor is copied directly, and ten are packed.
  for (const int tensors : {1, 10}) {
    const auto job = Job::Open(cluster.Options()).value();
    ASSERT_OK(job->ReserveGpu(0));
    std::vector<TensorSpec> specs;
    std::vector<Buffer> weights;
    std::vector<Buffer> gradients;
    std::vector<Update> updates;
    for (int id = 0; id < tensors; ++id) {
      specs.push_back({std::to_string(id), {kSize}, Dtype::kFp32});
      weights.push_back({id, Filled(kSize, 1), std::nullopt, rig.On(0)});
      gradients.push_back({id, Filled(kSize, 3), std::nullopt, rig.On(0)});
      updates.push_back({id});
    }
    ASSERT_OK(job->Add(specs));
    absl::Status status;
    const auto step = [&] {
      status = job->AdoptEdits(weights).Wait();
      if (status.ok()) status = job->Push(gradients, /*sum=*/false).Wait();
      if (status.ok()) status = job->Commit(updates, step_options).status();
      if (status.ok()) status = job->Pull(weights, /*guard=*/true).Wait();
    };
    // It pins what the others use, since a failure to do so is not an error.
    step();
    auto* const first = static_cast<std::byte*>(weights[0].data);
    for (int call = 1;; ++call) {
      SCOPED_TRACE(testing::Message() << "call " << call << " for " << tensors << " tensors");
      const auto edit = static_cast<float>(10 * call);
      const Bytes edited = BytesOf(std::vector(kSize, edit));
      rig.Put(first, edited);
      const bool fired = FailsAtCall(call, step);
      EXPECT_EQ(SimulatedGpuGet("unfinished"), 0);
      if (!fired) {
        EXPECT_OK(status);
        EXPECT_GT(call, 20);
        break;
      }
      EXPECT_THAT(status.ToString(),
                  testing::ContainsRegex(
                      "FAILED_PRECONDITION: (tensor '.': )?cuda:0 .physical GPU 3.: cu"));

      job->Abort("a test");
      ASSERT_OK(job->Pull(weights, /*guard=*/false).Wait());
      rig.Put(first, edited);
      step();
      ASSERT_OK(status);
      EXPECT_TRUE(AllNear(FloatsAt(first, kSize), edit - 0.1F));
      // Had a gradient been lost or counted twice, the first moment would have left this curve.
      const auto steps = static_cast<float>(job->progress().step);
      EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 3 * (1 - std::pow(0.9F, steps))));
    }
  }
}

}  // namespace
}  // namespace farstep::client
