// The copies and kernels of one buffer.

#include <algorithm>
#include <numeric>

#include "client/device/staging_pool.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/kernels.h"
#include "tests/client/device/rig.h"

namespace farstep::client {
namespace {

// Sizes in bytes that use the direct copies, then the kernels, then all of a buffer.
std::vector<std::vector<int64_t>> FrameShapes() {
  std::vector<int64_t> full(StagingBuffer::kMaxSpans - 1, 2);
  full.push_back(StagingBuffer::kMaxBytes - 2 * std::ssize(full));
  return {{2},
          {1 << 20, 1 << 20},
          {2, 6, 8, 14, 16, 18, 4098, 32766, 32768, 32770, 1 << 20},
          std::vector<int64_t>(StagingBuffer::kMaxSpans, 2),
          full};
}

uint64_t ChecksumOf(std::span<const std::byte> bytes) {
  return kernels::Checksum(bytes.data(), std::ssize(bytes));
}

class StagingBufferTest : public RigTest {
 protected:
  void SetUp() override {
    RigTest::SetUp();
    if (IsSkipped()) return;
    pool = StagingPool::Reserve(OpenCudaDevice(0).value(), {1, 1}, pins).value();
    staging = pool->outbound().Take([] { return false; }).value();
  }

  // Puts random bytes on the GPU, with a copy in `mirror`, and cuts `spans` from them.
  void LayOut(const std::vector<int64_t>& sizes, int64_t gap) {
    mirror = RandomBytes(std::accumulate(sizes.begin(), sizes.end(), gap * (std::ssize(sizes) + 1)),
                         gap);
    memory = OnGpu(mirror);
    spans.clear();
    for (std::byte* next = memory + gap; const int64_t size : sizes) {
      spans.emplace_back(next, size);
      next += size + gap;
    }
  }

  std::span<std::byte> Mirrored(size_t span) {
    return std::span(mirror).subspan(spans[span].data() - memory, spans[span].size());
  }

  Bytes EndToEnd() {
    Bytes bytes;
    for (size_t i = 0; i < spans.size(); ++i) std::ranges::copy(Mirrored(i), back_inserter(bytes));
    return bytes;
  }

  bool GpuMatchesMirror() { return rig.Get(memory, std::ssize(mirror)) == mirror; }

  Pins pins{/*enabled=*/true};
  std::unique_ptr<StagingPool> pool;
  BufferQueue::Lease staging;
  Bytes mirror;
  std::byte* memory = nullptr;
  StagingBuffer::Spans spans;
};

TEST_F(StagingBufferTest, MovesAndChecksumsSpansOfAnyAlignment) {
  for (const auto& sizes : FrameShapes()) {
    for (const int64_t gap : {0, 2, 8}) {
      SCOPED_TRACE(testing::Message() << sizes.size() << " spans, " << gap << " bytes apart");
      LayOut(sizes, gap);
      const std::vector<uint64_t> checksums = staging->Checksums(spans).value();
      ASSERT_EQ(checksums.size(), spans.size());
      for (size_t i = 0; i < spans.size(); ++i)
        ASSERT_EQ(checksums[i], ChecksumOf(Mirrored(i))) << i;

      const Bytes original = EndToEnd();
      const std::span<std::byte> room = staging->room().first(original.size());
      const ByteSpans parts = {room.first(room.size() / 3 + 1), room.subspan(room.size() / 3 + 1)};
      ASSERT_OK(staging->Fetch(spans, parts));
      ASSERT_TRUE(std::ranges::equal(room, original));

      for (std::byte& byte : room) byte = ~byte;
      for (size_t i = 0; i < spans.size(); ++i) {
        for (std::byte& byte : Mirrored(i)) byte = ~byte;
      }
      ASSERT_OK(staging->Store(spans, parts));
      ASSERT_TRUE(GpuMatchesMirror());
    }
  }
}

TEST_F(StagingBufferTest, GathersSpansEndToEndOnTheGpu) {
  for (const auto& sizes : FrameShapes()) {
    LayOut(sizes, /*gap=*/6);
    const std::span<std::byte> gathered = staging->Gather(spans).value();
    EXPECT_TRUE(rig.Get(gathered.data(), std::ssize(gathered)) == EndToEnd());
  }
}

TEST_F(StagingBufferTest, ChecksumsMoreThanAFrameAndMoreThanATable) {
  for (const auto& sizes : {std::vector<int64_t>{1 << 20, 6, 1 << 20, (1 << 19) + 2},
                            std::vector<int64_t>(StagingBuffer::kMaxChecksums + 3, 10)}) {
    LayOut(sizes, /*gap=*/2);
    const std::vector<uint64_t> checksums = staging->Checksums(spans).value();
    ASSERT_EQ(checksums.size(), spans.size());
    for (size_t i = 0; i < spans.size(); ++i) ASSERT_EQ(checksums[i], ChecksumOf(Mirrored(i))) << i;
  }
}

TEST_F(StagingBufferTest, WritesDenseSpansAndDeltasUnlessTheyWereEdited) {
  // As many spans as a frame has. Every fourth has a delta, which straddles two blocks.
  constexpr int64_t kWeights = StagingBuffer::kLeastPatch;
  constexpr int64_t kSkip = kernels::kDeltaBlock - kWeights / 2;
  std::vector<int64_t> sizes(StagingBuffer::kMaxSpans - 16, 2);
  for (size_t i = 0; i < sizes.size(); i += 4) sizes[i] = 2 * kWeights;
  LayOut(sizes, /*gap=*/2);
  std::vector<StagingBuffer::Target> targets;
  std::byte* next = staging->room().data();
  Bytes dense;
  for (size_t i = 0; i < spans.size(); ++i) {
    const std::span<std::byte> old = Mirrored(i);
    StagingBuffer::Target& target = targets.emplace_back(StagingBuffer::Target{spans[i]});
    const bool edited = i % 3 == 1;
    if (i % 3 != 0) target.expected = ChecksumOf(old) + (edited ? 1 : 0);
    Bytes fresh(old.begin(), old.end());
    fresh.front() ^= std::byte{1};
    fresh.back() ^= std::byte{2};
    if (i % 4 == 0) {
      std::vector<uint16_t> before(kSkip + kWeights);
      std::vector<uint16_t> after(kSkip + kWeights);
      std::memcpy(&before[kSkip], old.data(), old.size());
      std::memcpy(&after[kSkip], fresh.data(), fresh.size());
      Bytes delta(kernels::MostDeltaBytes(kSkip + kWeights));
      using enum kernels::BlockKinds;
      delta.resize(kernels::EncodeDelta(before.data(), after.data(), kSkip + kWeights, delta.data(),
                                        i % 8 == 0 ? kSmallest : kBitmapOnly));
      target.delta = std::span(next, delta.size());
      target.skip = kSkip;
      next = std::ranges::copy(delta, next).out;
    } else {
      dense.insert(dense.end(), fresh.begin(), fresh.end());
    }
    if (!edited) std::ranges::copy(fresh, old.begin());
  }
  std::ranges::copy(dense, next);
  const auto outcomes = staging->Apply(targets, {std::span(next, dense.size())}).value();
  EXPECT_TRUE(GpuMatchesMirror());
  for (size_t i = 0; i < spans.size(); ++i) {
    ASSERT_EQ(outcomes[i].written, i % 3 != 1) << i;
    if (i % 4 != 0) continue;
    ASSERT_EQ(outcomes[i].checksum, ChecksumOf(Mirrored(i))) << i;
  }
}

}  // namespace
}  // namespace farstep::client
