// The staging pool's size, and what its transfers wait for.

#include <gmock/gmock.h>

#include <atomic>
#include <thread>

#include "client/device/staging_buffer.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "tests/client/device/simulation.h"

namespace farstep::client {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::HasSubstr;

using StagingPoolTest = RigTest;

// Keeps calls of one kind waiting, as a server does during an update.
struct Jam {
  std::shared_ptr<Endpoint> operator()(std::shared_ptr<Endpoint> server) {
    class Jammed final : public Endpoint {
     public:
      Jammed(Jam& jam, std::shared_ptr<Endpoint> server) : jam_(jam), server_(std::move(server)) {}
      int Lanes() const override { return server_->Lanes(); }
      absl::Status Invoke(const Call& call) override {
        if (call.request.GetDescriptor() == jam_.kind) {
          ++jam_.arrived;
          while (jam_.closed && !call.cancelled()) std::this_thread::sleep_for(1ms);
        }
        return server_->Invoke(call);
      }

     private:
      Jam& jam_;
      const std::shared_ptr<Endpoint> server_;
    };
    return std::make_shared<Jammed>(*this, std::move(server));
  }

  const google::protobuf::Descriptor* kind;
  std::atomic<bool> closed = true;
  std::atomic<int> arrived = 0;
};

// A server behind a link with so many lanes and such a round trip.
class Distant final : public Endpoint {
 public:
  Distant(std::shared_ptr<Endpoint> server, int lanes, Clock::duration round_trip)
      : server_(std::move(server)), lanes_(lanes), round_trip_(round_trip) {}

  int Lanes() const override { return lanes_; }
  bool OverNetwork() const override { return round_trip_ > 0ms; }
  absl::Status Invoke(const Call& call) override {
    std::this_thread::sleep_for(round_trip_);
    return server_->Invoke(call);
  }

 private:
  const std::shared_ptr<Endpoint> server_;
  const int lanes_;
  const Clock::duration round_trip_;
};

TEST_F(StagingPoolTest, ItsSizeFollowsTheLinksWithinBounds) {
  const auto slots = [](int servers, int lanes, Clock::duration round_trip,
                        JobOptions options = {.ring_slots = kRingSlotsByLink}) {
    const auto job = OpenJob(std::move(options), servers, [&](std::shared_ptr<Endpoint> server) {
      return std::make_shared<Distant>(std::move(server), lanes, round_trip);
    });
    EXPECT_OK(job->ReserveGpu(0));
    return SimulatedGpuGet("gpu0.bytes") / StagingBuffer::kBytes;
  };
  EXPECT_EQ(slots(1, 1, 0ms), 2 + 2);
  EXPECT_EQ(slots(1, 3, 0ms), 3 + 3);
  EXPECT_EQ(slots(1, 16, 0ms), 8 + 8);
  EXPECT_EQ(slots(4, 3, 0ms), 12 + 8);
  EXPECT_EQ(slots(7, 3, 0ms), 16 + 8);
  // At 25 Gb/s that is more than two frames, and a sleep can only last longer.
  EXPECT_GE(slots(1, 3, 1500us), 5 + 5);
  EXPECT_EQ(slots(1, 3, 20ms), 16 + 8);
  EXPECT_EQ(slots(1, 3, 20ms, {.ring_slots = 1}), 1 + 1);
  EXPECT_EQ(slots(1, 3, 20ms, {}), 8 + 8);
}

TEST_F(StagingPoolTest, ItsMemoryIsReservedUpFrontAndFreedAtClose) {
  const Parameter parameter{0, 0, Filled(kElements, 1), Filled(kElements, 1), rig.On(0)};
  const int64_t before = SimulatedGpuGet("gpu0.bytes");
  const auto job = OpenWithTensor(kElements, {.ring_slots = 8});
  EXPECT_EQ(SimulatedGpuGet("pinned_bytes"), 16 * StagingBuffer::kBytes);
  EXPECT_EQ(SimulatedGpuGet("gpu0.bytes"), before + 16 * StagingBuffer::kBytes);
  SimulatedGpuSet("capacity", SimulatedGpuGet("gpu0.bytes"));
  ASSERT_OK(job->ReserveGpu(0));
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  SimulatedGpuSet("driver.allocations", 0);
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  EXPECT_EQ(SimulatedGpuGet("driver.allocations"), 0);
  ASSERT_OK(job->Close(/*remove=*/false));
  EXPECT_EQ(SimulatedGpuGet("pinned_bytes"), 0);
  EXPECT_EQ(SimulatedGpuGet("gpu0.bytes"), before);
  EXPECT_THAT(job->ReserveGpu(0).ToString(), HasSubstr("closed"));
}

TEST_F(StagingPoolTest, AFullGpuIsNamedWithTheBytesWantedAndFree) {
  SimulatedGpuSet("capacity", 5 << 20);
  const auto job = OpenJob({.ring_slots = kRingSlotsByLink});
  EXPECT_FAILS(job->ReserveGpu(0), kResourceExhausted,
               "cuda:0 (physical GPU 3) is out of memory: the staging pool needs 30.0 MiB and 5.0 "
               "MiB is free");
  EXPECT_EQ(SimulatedGpuGet("pinned_bytes"), 0);
  SimulatedGpuSet("capacity", 1 << 30);
  EXPECT_OK(job->ReserveGpu(0));
}

TEST_F(StagingPoolTest, ATransferWaitsForNoLaterWorkAndNoOtherStream) {
  const auto job = OpenWithTensor(kElements);
  std::byte* gradient = Filled(kElements, 1);
  const Gate other(rig, 0);
  Gate earlier(rig, 1);
  const Transfer push = job->Push({{{0, gradient, std::nullopt, rig.On(1)}}}, false);
  const Gate later(rig, 1);
  EXPECT_FALSE(push.Done());
  earlier.Open();
  EXPECT_OK(push.Wait());
}

TEST_F(StagingPoolTest, AStreamThatHangsIsNamedAndItsMemoryIsLeftAlone) {
  const auto job = OpenWithTensor(kElements, {.timeout = 1});
  const Gate gate(rig, 1);
  const absl::Status status =
      job->Pull({{{0, Filled(kElements, 1), std::nullopt, rig.On(1)}}}, /*guard=*/false).Wait();
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
  EXPECT_THAT(status.ToString(), HasSubstr("cuda:0 (physical GPU 3): the work queued"));
  EXPECT_EQ(TakeCounts().copies, 0);
}

TEST_F(StagingPoolTest, AbortEndsAWaitForTheTrainersStream) {
  const auto job = OpenWithTensor(kElements);
  const Gate gate(rig, 1);
  const Transfer push = job->Push({{{0, Filled(kElements, 1), std::nullopt, rig.On(1)}}}, false);
  const auto start = Clock::now();
  std::this_thread::sleep_for(20ms);  // Either way passes, but a lane should get into the wait.
  job->Abort("a test");
  EXPECT_TRUE(absl::IsCancelled(push.Wait()));
  EXPECT_LT(Clock::now() - start, 20s);
}

TEST_F(StagingPoolTest, AbortReturnsOnlyOnceTheGpuHasLetGo) {
  const auto job = OpenWithTensor(kElements, {.ring_slots = 1});
  job->Pull({{{0, Filled(kElements, 1), std::nullopt, rig.On(0)}}}, /*guard=*/false);
  ASSERT_TRUE(Eventually([] { return SimulatedGpuGet("driver.copies") > 0; }));
  job->Abort("a test");
  EXPECT_EQ(SimulatedGpuGet("unfinished"), 0);
}

TEST_F(StagingPoolTest, PullsThatWaitOnOneServerHoldUpNothingElse) {
  Jam jam{v1::PullRequest::descriptor()};
  int wrapped = 0;
  const auto job = OpenWithTensor(kElements, {.ring_slots = 1}, /*servers=*/2, [&](auto server) {
    return wrapped++ == 0 ? jam(server) : server;
  });
  const Transfer pull = job->Pull({{{0, Filled(kElements, 1), std::nullopt, rig.On(0)}}}, false);
  ASSERT_TRUE(Eventually([&] { return jam.arrived > 1; }));
  EXPECT_OK(job->Push({{{0, Filled(kElements, 1), std::nullopt, rig.On(0)}}}, false).Wait());
  EXPECT_TRUE(Eventually([&] { return job->traffic().pulled >= 4 * 4 * kChunkElements; }));
  EXPECT_FALSE(pull.Done());
  jam.closed = false;
  EXPECT_OK(pull.Wait());
}

TEST_F(StagingPoolTest, PushesThatWaitOnAServerHoldUpNoPull) {
  Jam jam{v1::PushRequest::descriptor()};
  const auto job = OpenWithTensor(kElements, {.ring_slots = 1}, /*servers=*/2, std::ref(jam));
  const Transfer push = job->Push({{{0, Filled(kElements, 1), std::nullopt, rig.On(0)}}}, false);
  ASSERT_TRUE(Eventually([&] { return jam.arrived > 0; }));
  const Transfer pull = job->Pull({{{0, Filled(kElements, 1), std::nullopt, rig.On(0)}}}, false);
  EXPECT_TRUE(Eventually([&] { return pull.Done(); }));
  jam.closed = false;
  EXPECT_OK(push.Wait());
  EXPECT_OK(pull.Wait());
}

}  // namespace
}  // namespace farstep::client
