// Which host memory is pinned, for how long, and whether frames then pass the staging pool by.

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <algorithm>

#include "absl/strings/str_split.h"
#include "client/device/staging_pool.h"
#include "tests/client/device/simulation.h"

namespace farstep::client {
namespace {

constexpr int64_t kSection = Pinnable::kSectionBytes;

int64_t Pinned() { return SimulatedGpuGet("pinned_bytes"); }

// The warnings about pinning that `work` logs.
int64_t WarningsOf(const std::function<void()>& work) {
  testing::internal::CaptureStderr();
  work();
  const std::vector<std::string> parts =
      absl::StrSplit(testing::internal::GetCapturedStderr(), "could not pin");
  return std::ssize(parts) - 1;
}

// Three sections that are on offer, and never touched.
class PinsTest : public testing::Test {
 protected:
  ~PinsTest() override {
    offer.reset();
    munmap(memory.data(), memory.size());
  }

  ByteSpans At(int64_t offset, int64_t bytes = 8) const { return {memory.subspan(offset, bytes)}; }

  const std::unique_ptr<Device> device = OpenCudaDevice(0).value();
  const std::span<std::byte> memory{
      static_cast<std::byte*>(
          mmap(nullptr, 3 * kSection, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
      3 * kSection};
  std::optional<Pinnable> offer{std::in_place, memory};
};

TEST_F(PinsTest, NeighboursAreJoinedButNotAcrossSections) {
  Pins pins(/*enabled=*/true, 3 * kSection);
  const ByteSpans parts = {At(kSection - 24)[0], At(kSection - 16, 24)[0], At(kSection + 16)[0]};
  EXPECT_FALSE(pins.Pin(*device, parts, /*most=*/2));
  const Bytes elsewhere(8);
  EXPECT_FALSE(pins.Pin(*device, {parts[0], elsewhere}, /*most=*/3));
  EXPECT_EQ(Pinned(), 0);
  std::vector<std::pair<int64_t, size_t>> runs;
  const ByteSpans pinned = pins.Pin(*device, parts, /*most=*/3).value_or(ByteSpans());
  for (const auto& run : pinned)
    runs.emplace_back(run.data() - memory.data() - kSection, run.size());
  EXPECT_EQ(runs, (decltype(runs){{-24, 24}, {0, 8}, {16, 8}}));
  EXPECT_EQ(Pinned(), 2 * kSection);
}

TEST_F(PinsTest, TheBoundGivesOneWarningAndKeepsWhatIsPinned) {
  Pins pins(/*enabled=*/true, kSection);
  EXPECT_TRUE(pins.Pin(*device, At(0), 1));
  EXPECT_EQ(WarningsOf([&] {
              EXPECT_FALSE(pins.Pin(*device, At(kSection), 1));
              EXPECT_FALSE(pins.Pin(*device, At(2 * kSection), 1));
            }),
            1);
  EXPECT_TRUE(pins.Pin(*device, At(8), 1));
  EXPECT_EQ(Pinned(), kSection);
}

TEST_F(PinsTest, TheEndOfAnOfferUnpinsItAndMakesRoomUnderTheBound) {
  Pins pins(/*enabled=*/true, kSection);
  EXPECT_TRUE(pins.Pin(*device, At(0), 1));
  offer.reset();
  EXPECT_EQ(Pinned(), 0);
  EXPECT_FALSE(pins.Pin(*device, At(0), 1));
  offer.emplace(memory);
  EXPECT_TRUE(pins.Pin(*device, At(0), 1));
  EXPECT_EQ(Pinned(), kSection);
}

TEST_F(PinsTest, MemoryThatTwoJobsUseStaysPinnedUntilBothHaveClosed) {
  Pins first(/*enabled=*/true, kSection);
  Pins second(/*enabled=*/true, kSection);
  EXPECT_TRUE(first.Pin(*device, At(0), 1));
  EXPECT_TRUE(second.Pin(*device, At(0), 1));
  first.Release();
  EXPECT_EQ(Pinned(), kSection);
  second.Release();
  EXPECT_EQ(Pinned(), 0);
}

// CUDA, with an eye on the host's side of the staging pool.
class WatchedDevice final : public Device {
 public:
  explicit WatchedDevice(std::span<std::byte>& pool) : pool_(pool) {}

  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) override {
    absl::StatusOr<Memory> memory = cuda_->AllocatePinned(bytes);
    if (memory.ok()) pool_ = std::span(memory->get(), bytes);
    return memory;
  }

  std::string name() const override { return cuda_->name(); }
  absl::StatusOr<int64_t> FreeBytes() override { return cuda_->FreeBytes(); }
  absl::StatusOr<Memory> Allocate(int64_t bytes) override { return cuda_->Allocate(bytes); }
  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> memory) override {
    return cuda_->Pin(memory);
  }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool pinned) override {
    return cuda_->NewStream(pinned);
  }
  void MakeCurrent() override { cuda_->MakeCurrent(); }
  absl::Status CheckAddress(const void* address) override { return cuda_->CheckAddress(address); }
  absl::StatusOr<std::unique_ptr<Event>> Record(void* stream) override {
    return cuda_->Record(stream);
  }

 private:
  const std::unique_ptr<Device> cuda_ = OpenCudaDevice(0).value();
  std::span<std::byte>& pool_;
};

class PinningTest : public RigTest, public testing::WithParamInterface<Wire> {
 protected:
  // With weights of 1, which have been adopted.
  std::unique_ptr<Job> Open(bool pin = true) {
    JobOptions options = cluster.Options("run");
    options.pin_memory = pin;
    options.ring_slots = 2;
    options.deltas = Deltas::kOff;
    options.open_gpu = [this](int) { return std::make_unique<WatchedDevice>(pool); };
    std::unique_ptr<Job> job = WithTensor(Job::Open(options).value(), kElements);
    EXPECT_OK(job->AdoptEdits({&weight, 1}).Wait());
    return job;
  }

  void Step(Job& job, float expected) {
    job.Push({&gradient, 1}, /*sum=*/false);
    ASSERT_OK(job.Commit(update, step_options));
    ASSERT_OK(job.Pull({&weight, 1}, /*guard=*/true).Wait());
    EXPECT_TRUE(AllNear(FloatsAt(static_cast<std::byte*>(weight.data), kElements), expected));
  }

  // Whether a step writes to the room of any slot.
  bool StepIsStaged(Job& job, float expected) {
    std::ranges::fill(pool, std::byte{0});
    Step(job, expected);
    for (size_t at = 0; at < pool.size(); at += StagingBuffer::kBytes) {
      const auto room = pool.subspan(at + StagingBuffer::kTableBytes, StagingBuffer::kMaxBytes);
      if (std::ranges::count(room, std::byte{0}) != StagingBuffer::kMaxBytes) return true;
    }
    return false;
  }

  static constexpr int64_t kRingBytes = 4 * StagingBuffer::kBytes;
  Cluster cluster{GetParam(), 2};
  std::span<std::byte> pool;
  const Buffer weight{0, Filled(kElements, 1), std::nullopt, rig.On(0)};
  const Buffer gradient{0, Filled(kElements, 1), std::nullopt, rig.On(0)};
};
FARSTEP_ON_EACH_TRANSPORT(PinningTest);

TEST_P(PinningTest, OnlyGrpcStagesAndCloseUnpinsAll) {
  const auto job = Open();
  EXPECT_EQ(StepIsStaged(*job, 0.9), GetParam() == Wire::kGrpc);
  EXPECT_EQ(TakeCounts().pageable_copies, 0);
  if (GetParam() == Wire::kInProcess) {
    // The slots, to the end of a page on each server, and not the masters and moments.
    EXPECT_GE(Pinned() - kRingBytes, 4 * kElements);
    EXPECT_LT(Pinned() - kRingBytes, 4 * kElements + kChunkElements);
  }
  ASSERT_OK(job->Close(/*remove=*/false));
  EXPECT_EQ(Pinned(), 0);
  EXPECT_EQ(cluster.Inspect(0).jobs, 1);
}

TEST_P(PinningTest, FramesStillPassTheRingByAfterAMove) {
  const auto job = Open();
  Step(*job, 0.9);
  const std::vector<std::string> both = job->servers();
  ASSERT_OK(job->Move({both[0]}));
  Step(*job, 0.8);
  ASSERT_OK(job->Move(both));
  EXPECT_EQ(StepIsStaged(*job, 0.7), GetParam() == Wire::kGrpc);
}

TEST_P(PinningTest, NothingIsPinnedIfTheTrainerSaysSo) {
  const auto job = Open(/*pin=*/false);
  Step(*job, 0.9);
  EXPECT_EQ(Pinned(), 0);
}

TEST_P(PinningTest, ARefusalGivesOneWarningAndTheSameResults) {
  SimulatedGpuSet("pin_limit", kRingBytes);
  EXPECT_EQ(WarningsOf([&] { EXPECT_TRUE(StepIsStaged(*Open(), 0.9)); }),
            GetParam() == Wire::kGrpc ? 0 : 1);
  EXPECT_EQ(TakeCounts().pageable_copies, 0);
}

TEST_P(PinningTest, RingsThatCannotBePinnedGiveOneWarningAndTheSameResults) {
  SimulatedGpuSet("pin_limit", 0);
  EXPECT_EQ(WarningsOf([&] {
              const auto job = Open();
              EXPECT_OK(job->ReserveGpu(1));
              Step(*job, 0.9);
            }),
            1);
}

TEST_P(PinningTest, AServerThatRestartsTakesOnlyItsOwnPinsAlong) {
  const auto job = Open();
  Step(*job, 0.9);
  const int64_t before = Pinned();
  cluster.Restart(0);
  EXPECT_TRUE(Eventually([&] { return (Pinned() < before) == (GetParam() == Wire::kInProcess); }));
  EXPECT_FAILS(job->Push({&gradient, 1}, /*sum=*/false).Wait(), kNotFound, "restarted");
}

}  // namespace
}  // namespace farstep::client
