// Servers whose memory is too small for Trainer::AddModel.

#ifndef FARSTEP_TESTS_SERVER_SPILL_SPILLING_H_
#define FARSTEP_TESTS_SERVER_SPILL_SPILLING_H_

#include <thread>

#include "common/base/status.h"
#include "common/protocol/spill.h"
#include "server/server.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep::server {

inline constexpr int64_t kMiB = 1 << 20;
inline constexpr int64_t kPage = StateLayout().Bytes(kChunkElements);
// Of the model's large tensor: three and a half pages, and 1.75 MiB of slots.
inline constexpr int64_t kState = 7 * kPage / 2;
// Beside the two buffers, these have room for the slots and for no page, or for a whole one.
inline constexpr int64_t kNoPage = 2 * kSpillBufferBytes + 2 * kMiB;
inline constexpr int64_t kOnePage = kNoPage + kPage;

class SpillTest : public testing::Test {
 protected:
  // Each call adds one to `disks`.
  ServerOptions Spilling(int64_t memory, int64_t spill = 64 * kMiB, int threads = 2) {
    disks.push_back(Disk::Open(scratch / "spill", spill).value());
    return {.memory = memory,
            .threads = threads,
            .data_dir = std::make_shared<checkpoint::Folder>(
                checkpoint::Folder::Open(scratch.path()).value()),
            .spill = disks.back()};
  }

  static Trainer Trained(int steps, JobOptions options) {
    Trainer trainer(std::move(options));
    trainer.AddModel();
    trainer.Train(steps);
    return trainer;
  }

  // For what a server does in the background. The limit only turns a hang into a failure.
  static bool Eventually(const std::function<bool()>& condition) {
    for (const auto limit = Clock::now() + std::chrono::minutes(1); Clock::now() < limit;) {
      if (condition()) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return false;
  }

  // As a streaming trainer does in a later micro-batch: it pulls while the slots hold a gradient.
  static absl::StatusOr<std::vector<uint32_t>> PullBehindAGradient(Trainer& trainer,
                                                                   Region region) {
    FARSTEP_RETURN_IF_ERROR(trainer.Push(0, Values(trainer.weight(0).size(), 1)));
    kernels::Array weights(Dtype::kBf16, region.size());
    const Buffer buffer{0, weights.data(), region};
    FARSTEP_RETURN_IF_ERROR(trainer->Pull({&buffer, 1}, /*guard=*/false).Wait());
    return weights.AllBits();
  }

  v1::Spill disk(int index = 0) const { return disks[index]->Describe(); }

  const Scratch scratch;
  std::vector<std::shared_ptr<Disk>> disks;
};

}  // namespace farstep::server

#endif  // FARSTEP_TESTS_SERVER_SPILL_SPILLING_H_
