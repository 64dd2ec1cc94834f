// What a step asks of the driver. Counts, unlike times, do not depend on the machine.

#include <gmock/gmock.h>

#include <tuple>

#include "tests/client/device/simulation.h"

namespace farstep::client {
namespace {

// 128 MiB of bf16 weights in 32 tensors.
class LargeStepTest : public RigTest, public testing::WithParamInterface<std::tuple<Wire, int>> {
 protected:
  static constexpr int kTensors = 32;
  static constexpr int64_t kTensorBytes = 4 << 20;

  LargeStepTest() : cluster(std::get<0>(GetParam()), std::get<1>(GetParam()), int64_t{1} << 30) {}

  void Open(Deltas deltas) {
    JobOptions options = cluster.Options();
    options.deltas = deltas;
    job = Job::Open(options).value();
    ASSERT_OK(job->ReserveGpu(0));
    std::vector<TensorSpec> specs;
    const Bytes ones = BytesOf(std::vector<uint16_t>(kTensorBytes / 2, 0x3f80));
    std::byte* gradient = OnGpu(ones);
    for (int id = 0; id < kTensors; ++id) {
      specs.push_back({std::to_string(id), {kTensorBytes / 2}, Dtype::kBf16});
      weights.push_back({id, OnGpu(ones), std::nullopt, rig.On(0)});
      gradients.push_back({id, gradient, std::nullopt, rig.On(0)});
      updates.push_back({id});
    }
    ASSERT_OK(job->Add(specs));
  }

  // As with overlap: each tensor travels on its own, and pulls are guarded.
  Counts Step() {
    TakeCounts();
    job->AdoptEdits(weights);
    for (const Buffer& gradient : gradients) job->Push({&gradient, 1}, /*sum=*/false);
    EXPECT_OK(job->Commit(updates, {.groups = {{.lr = 1e-5}}}));
    std::vector<Transfer> pulls;
    pulls.reserve(weights.size());
    for (const Buffer& weight : weights) pulls.push_back(job->Pull({&weight, 1}, /*guard=*/true));
    for (const Transfer& pull : pulls) EXPECT_OK(pull.Wait());
    return TakeCounts();
  }

  Cluster cluster;
  std::unique_ptr<Job> job;
  std::vector<Buffer> weights;
  std::vector<Buffer> gradients;
  std::vector<Update> updates;
};

INSTANTIATE_TEST_SUITE_P(, LargeStepTest,
                         testing::Values(std::tuple(Wire::kInProcess, 1),
                                         std::tuple(Wire::kGrpc, 2), std::tuple(Wire::kShm, 2),
                                         std::tuple(Wire::kUcxTcp, 1)),
                         [](const auto& info) { return NameOf(std::get<0>(info.param)); });

TEST_P(LargeStepTest, EachFrameTakesOneWaitAndTheSearchForEditsOneMore) {
  constexpr int kFrames = 64;
  const bool deltas = std::get<0>(GetParam()) == Wire::kGrpc;
  Open(deltas ? Deltas::kOn : Deltas::kOff);
  Step();
  const int64_t pulled = job->traffic().pulled;
  const Counts counts = Step();
  EXPECT_EQ(job->traffic().pulled - pulled < kTensors * kTensorBytes, deltas);
  EXPECT_EQ(counts.waits, 2 * kFrames + 1);
  // A push is one copy. A pull, like the search, sends a table and gets checksums back.
  EXPECT_EQ(counts.copies, 3 * kFrames + 2);
  EXPECT_EQ(counts.launches, (deltas ? 3 : 2) * kFrames + 1);
  EXPECT_EQ(counts.pageable_copies, 0);
}

using CountsTest = RigTest;

TEST_F(CountsTest, UneditedWeightsTakeOneLaunchAndStayOnTheGpu) {
  const auto job = OpenWithTensor(kElements);
  const Parameter parameter{0, 0, Filled(kElements, 1), Filled(kElements, 1), rig.On(0)};
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  TakeCounts();
  SimulatedGpuSet("driver.bytes_down", 0);
  ASSERT_OK(job->AdoptEdits({{{0, parameter.weight, std::nullopt, rig.On(0)}}}).Wait());
  EXPECT_EQ(SimulatedGpuGet("driver.bytes_down"), 10 * sizeof(uint64_t));
  EXPECT_THAT(TakeCounts(), testing::FieldsAre(/*waits=*/1, /*copies=*/2, /*launches=*/1, 0));
}

TEST_F(CountsTest, AStepWithoutGuardsLaunchesOnlyTheSearch) {
  const auto job = OpenWithTensor(kElements);
  const Parameter parameter{0, 0, Filled(kElements, 1), Filled(kElements, 1), rig.On(0)};
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  TakeCounts();
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  EXPECT_EQ(TakeCounts().launches, 1);
}

TEST_F(CountsTest, ThousandsOfSmallTensorsTakeOneLaunchEachWay) {
  constexpr int kTensors = 4096;
  const auto job = OpenJob({}, /*servers=*/1);
  ASSERT_OK(job->ReserveGpu(0));
  std::vector<TensorSpec> specs;
  std::vector<Buffer> buffers;
  std::byte* memory = Filled(3 * kTensors, 1);
  for (int i = 0; i < kTensors; ++i) {
    specs.push_back({std::to_string(i), {3}, Dtype::kFp32});
    buffers.push_back({i, memory + 12 * i, std::nullopt, rig.On(0)});
  }
  ASSERT_OK(job->Add(specs));
  ASSERT_OK(job->Write(State::kMaster, buffers).Wait());
  rig.Put(memory, Bytes(12 * kTensors));
  ASSERT_OK(job->Pull(buffers, /*guard=*/false).Wait());
  EXPECT_TRUE(AllNear(FloatsAt(memory, 3 * kTensors), 1));
  EXPECT_THAT(TakeCounts(), testing::FieldsAre(/*waits=*/2, /*copies=*/3, /*launches=*/2, 0));
}

}  // namespace
}  // namespace farstep::client
