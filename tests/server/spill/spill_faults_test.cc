// A spill file that is damaged, fails or is full. The faults are real, and done to the open file.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "tests/server/spill/spilling.h"

namespace farstep::server {
namespace {

namespace fs = std::filesystem;

// The file has no other path.
fs::path PathOf(const Disk& disk) {
  for (const fs::path& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    if (fs::read_symlink(entry, gone) == disk.name() + " (deleted)") return entry;
  }
  throw std::runtime_error(disk.name() + " is not open");
}

// By default in chunk 1 of the first tensor, if all of that is on disk.
void FlipBit(const Disk& disk, int64_t offset = kPage + 7) {
  const Descriptor file(open(PathOf(disk).c_str(), O_RDWR));
  char byte = 0;
  ASSERT_EQ(pread(file.get(), &byte, 1, offset), 1);
  byte ^= 1;
  ASSERT_EQ(pwrite(file.get(), &byte, 1, offset), 1);
  ASSERT_EQ(fsync(file.get()), 0);
}

// From now on the kernel refuses the server's reads, or its writes.
void Reopen(const Disk& disk, int mode) {
  const fs::path path = PathOf(disk);
  const Descriptor file(open(path.c_str(), mode | O_DIRECT));
  ASSERT_GE(dup2(file.get(), std::stoi(path.filename())), 0);
}

int64_t Allocated(const Disk& disk) {
  struct stat status {};
  EXPECT_EQ(stat(PathOf(disk).c_str(), &status), 0);
  return status.st_blocks * 512;
}

class SpillFaultsTest : public SpillTest {
 protected:
  // Returns once the disk is idle.
  Trainer Stepped(JobOptions options) {
    Trainer trainer = Trained(1, std::move(options));
    EXPECT_TRUE(Eventually([&] { return disk().written() == 2 * kState; }));
    return trainer;
  }

  static absl::Status Step(Trainer& trainer) {
    return trainer.Step({{0, Values(trainer.weight(0).size(), 1)}}).status();
  }

  void ExpectLost(const absl::Status& status, const std::string& cause) {
    for (const std::string& part : {std::string("server server0:1: job 'run' is lost: chunk "),
                                    std::string("of tensor 'large'"), disks[0]->name(), cause}) {
      EXPECT_FAILS(status, kNotFound, part);
    }
    EXPECT_GE(disk().errors(), 1);
    EXPECT_EQ(cluster.Inspect(0).jobs, 0);
    EXPECT_TRUE(Eventually([&] { return Allocated(*disks[0]) < kPage; }));
  }

  // A refusal leaves the server as it was, and its job goes on.
  void ExpectRefusal(const Cluster& servers, int64_t elements, const std::string& text) {
    Trainer trainer = Trained(1, servers.Options());
    const Holdings before = servers.Inspect(0);
    EXPECT_FAILS(trainer->Add({{"more", {elements}, Dtype::kBf16}}), kResourceExhausted, text);
    EXPECT_EQ(servers.Inspect(0).memory, before.memory);
    EXPECT_EQ(servers.Inspect(0).spilled, before.spilled);
    EXPECT_EQ(disks.back()->Describe().used(), before.spilled);
    trainer.Train(1);
    EXPECT_EQ(trainer.ReadAll(), Undisturbed(2));
  }

  const Cluster cluster{Wire::kInProcess, {Spilling(kNoPage)}};
};

TEST_F(SpillFaultsTest, AFlippedBitEndsTheJobByNameAndItIsRestoredFromItsCheckpoint) {
  JobOptions options = cluster.Options("run", Resume::kIfPresent);
  options.checkpoints.folder = scratch / "saves";
  {
    Trainer trainer = Stepped(options);
    ASSERT_OK(trainer->Save("", "").Wait());
    trainer.Train(1);
    ASSERT_TRUE(Eventually([&] { return disk().written() == 3 * kState; }));
    FlipBit(*disks[0]);
    const absl::Status status = Step(trainer);
    ExpectLost(status, "fail their checksum");
    EXPECT_FAILS(status, kNotFound, "chunk 1 of");
  }
  Trainer heir(options);
  EXPECT_EQ(heir->progress().step, 1);
  heir.Train(2);
  EXPECT_EQ(heir.ReadAll(), Undisturbed(3));
}

TEST_F(SpillFaultsTest, ADamagedPageIsNeverSaved) {
  Trainer trainer = Stepped(cluster.Options("run"));
  FlipBit(*disks[0]);
  ExpectLost(trainer->Save(scratch / "saved", "").Wait(), "fail their checksum");
  EXPECT_FALSE(fs::exists(scratch / "saved/manifest.json"));
}

TEST_F(SpillFaultsTest, AnEditDoesNotHideDamage) {
  Trainer trainer = Stepped(cluster.Options("run"));
  FlipBit(*disks[0]);
  kernels::Array edit(Dtype::kBf16, Values{5});
  const Buffer buffer{0, edit.data(), Region{.offset = kChunkElements, .run = 1}};
  ExpectLost(trainer->AdoptEdits({&buffer, 1}).Wait(), "fail their checksum");
}

TEST_F(SpillFaultsTest, ADamagedCopyOfTheWeightsIsNeverPulled) {
  Trainer trainer = Stepped(cluster.Options("run"));
  const Region whole{.run = trainer.weight(0).size()};
  ASSERT_OK(PullBehindAGradient(trainer, whole));
  ASSERT_OK(trainer.Commit({{0}}));
  ASSERT_TRUE(Eventually([&] { return disk().written() == 3 * kState + 2 * kState / 6; }));
  FlipBit(*disks[0], kState + 7);
  ExpectLost(PullBehindAGradient(trainer, whole).status(), "fail their checksum");
}

TEST_F(SpillFaultsTest, AFailedReadEndsTheJob) {
  Trainer trainer = Stepped(cluster.Options("run"));
  Reopen(*disks[0], O_WRONLY);
  ExpectLost(Step(trainer), "cannot read bytes");
}

TEST_F(SpillFaultsTest, AFileThatIsCutShortEndsTheJob) {
  Trainer trainer = Stepped(cluster.Options("run"));
  fs::resize_file(PathOf(*disks[0]), kState - Disk::Align(1));
  ExpectLost(Step(trainer), "cut short");
}

TEST_F(SpillFaultsTest, AFailedWriteEndsTheJobBeforeTheOldPageIsUsed) {
  Trainer trainer = Stepped(cluster.Options("run"));
  Reopen(*disks[0], O_RDONLY);
  ASSERT_OK(Step(trainer));
  const absl::Status status = Step(trainer);
  Reopen(*disks[0], O_RDWR);
  EXPECT_FAILS(status, kNotFound, "cannot write bytes");
  EXPECT_FAILS(status, kNotFound, disks[0]->name());
}

TEST_F(SpillFaultsTest, SpaceIsAllocatedAtRegistration) {
  Trainer trainer(cluster.Options());
  ASSERT_OK(trainer->Add({{"w", {3 * kChunkElements}, Dtype::kBf16}}));
  EXPECT_GE(Allocated(*disks[0]), 3 * kPage);
  EXPECT_EQ(disk().written(), 0);
}

TEST_F(SpillFaultsTest, MoreThanTheBudgetsHoldIsRefused) {
  ExpectRefusal({Wire::kInProcess, {Spilling(kOnePage, kState)}}, 2 * kChunkElements, "on disk");
  ExpectRefusal({Wire::kInProcess, {Spilling(kOnePage)}}, 8 * kChunkElements, "gradients");
  // The trainer does not foresee that a page has to make way for the slots.
  ExpectRefusal({Wire::kInProcess, {Spilling(kOnePage, kState + kPage / 2)}}, kChunkElements,
                "raise --spill");
}

TEST_F(SpillFaultsTest, AFullDiskIsARefusal) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit limit{kState, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const absl::Cleanup restore = [&] {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  };
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  ExpectRefusal({Wire::kInProcess, {Spilling(kOnePage)}}, 2 * kChunkElements, "cannot reserve");
}

}  // namespace
}  // namespace farstep::server
