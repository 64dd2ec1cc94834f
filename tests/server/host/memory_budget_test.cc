#include "server/host/memory_budget.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <latch>
#include <limits>
#include <string>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"

namespace farstep::server {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using Sizes = std::vector<int64_t>;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kPlenty = int64_t{1} << 40;

int64_t PageSize() { return sysconf(_SC_PAGESIZE); }

// Zero if the range is not mapped.
int64_t ResidentBytes(std::byte* start, int64_t size) {
  std::vector<unsigned char> pages(size / PageSize());
  if (mincore(start, size, pages.data()) != 0) return 0;
  return std::count(pages.begin(), pages.end(), 1) * PageSize();
}

// The kernel's flags for the mapping that begins at `start`.
std::string FlagsOf(const std::byte* start) {
  const std::string first = absl::StrFormat("%x-", reinterpret_cast<uintptr_t>(start));
  std::ifstream smaps("/proc/self/smaps");
  bool found = false;
  for (std::string line; std::getline(smaps, line);) {
    found = found || absl::StartsWith(line, first);
    if (found && absl::StartsWith(line, "VmFlags:")) return line;
  }
  return "";
}

// Caps the process's address space at `room` more than it has now, until destroyed.
class AddressSpaceLimit {
 public:
  explicit AddressSpaceLimit(int64_t room) {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &before_);
    rlimit limit = before_;
    limit.rlim_cur = pages * PageSize() + room;
    EXPECT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
  }
  ~AddressSpaceLimit() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_ = {};
};

std::string Refusal(const absl::StatusOr<std::unique_ptr<MemoryBudget::Block>>& block) {
  EXPECT_EQ(block.status().code(), absl::StatusCode::kResourceExhausted);
  return std::string(block.status().message());
}

Workers TwoNodes() {
  setenv("HWLOC_SYNTHETIC", "numa:2 pu:1", 1);
  return Workers(2);
}

class MemoryBudgetTest : public testing::Test {
 protected:
  void TearDown() override { unsetenv("HWLOC_SYNTHETIC"); }

  Workers workers_ = TwoNodes();
  int64_t available_ = kPlenty;
  MemoryBudget memory_{100 * kMiB, workers_, [this] { return available_; }};
};

TEST_F(MemoryBudgetTest, ABlockIsResidentAndZeroOnEveryNode) {
  const Sizes sizes = {37 * kMiB + PageSize(), 3 * kMiB};
  const auto block = memory_.Allocate(sizes, 0);
  ASSERT_TRUE(block.ok()) << block.status();
  for (int node : {0, 1}) {
    std::byte* start = (*block)->OnNode(node);
    EXPECT_EQ(ResidentBytes(start, sizes[node]), sizes[node]);
    EXPECT_EQ(std::count(start, start + sizes[node], std::byte{0}), sizes[node]);
  }
}

TEST_F(MemoryBudgetTest, ALargeBlockAsksForHugePagesAndIsNotForked) {
  const auto block = memory_.Allocate(Sizes{5 * kMiB, 0}, 0);
  ASSERT_TRUE(block.ok()) << block.status();
  const std::byte* start = (*block)->OnNode(0);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(start) % (2 * kMiB), 0);
  EXPECT_EQ((*block)->bytes(), 5 * kMiB);
  EXPECT_THAT(FlagsOf(start), HasSubstr(" dc"));
  if (std::filesystem::exists("/sys/kernel/mm/transparent_hugepage")) {
    EXPECT_THAT(FlagsOf(start), HasSubstr(" hg"));
  }
}

TEST_F(MemoryBudgetTest, ATinyBlockCostsOnePageAndItsBookkeeping) {
  const auto block = memory_.Allocate(Sizes{0, 14}, 100);
  ASSERT_TRUE(block.ok()) << block.status();
  EXPECT_EQ((*block)->OnNode(0), nullptr);
  EXPECT_EQ(ResidentBytes((*block)->OnNode(1), PageSize()), PageSize());
  EXPECT_EQ((*block)->bytes(), PageSize() + 100);
  EXPECT_EQ(memory_.used(), PageSize() + 100);
}

TEST_F(MemoryBudgetTest, DestructionUnmapsAndRefunds) {
  auto block = memory_.Allocate(Sizes{4 * kMiB, 0}, 96 * kMiB);
  ASSERT_TRUE(block.ok()) << block.status();
  EXPECT_EQ(memory_.Free(), 0);
  std::byte* start = (*block)->OnNode(0);
  block->reset();
  EXPECT_EQ(ResidentBytes(start, 4 * kMiB), 0);
  EXPECT_EQ(memory_.Free(), memory_.budget());
}

TEST_F(MemoryBudgetTest, OverBudgetIsRefusedWithoutWaitingForTheWorkers) {
  const auto held = memory_.Allocate(Sizes{0, 0}, 40 * kMiB);
  const auto refused = std::make_shared<std::latch>(1);
  for (int node : {0, 1}) workers_.Run(node, 1, [refused](size_t) { refused->wait(); });
  EXPECT_THAT(Refusal(memory_.Allocate(Sizes{60 * kMiB, kMiB}, 0)),
              AllOf(HasSubstr("needs 61.0 MiB (63963136 bytes)"),
                    HasSubstr("only 60.0 MiB (62914560 bytes)"), HasSubstr("100.0 MiB budget")));
  refused->count_down();
  EXPECT_EQ(memory_.used(), 40 * kMiB);
}

TEST_F(MemoryBudgetTest, AShortMachineRefusesWhatTheBudgetAllows) {
  available_ = MemoryBudget::kHeadroom + 8 * kMiB;
  EXPECT_EQ(memory_.Free(), 8 * kMiB);
  EXPECT_THAT(Refusal(memory_.Allocate(Sizes{9 * kMiB, 0}, 0)),
              AllOf(HasSubstr("needs 9.0 MiB (9437184 bytes)"),
                    HasSubstr("only 8.0 MiB (8388608 bytes) is free on the machine")));
  EXPECT_EQ(memory_.used(), 0);
  EXPECT_TRUE(memory_.Allocate(Sizes{8 * kMiB, 0}, 0).ok());
}

TEST_F(MemoryBudgetTest, MemoryTakenByAnotherProcessMidwayEndsInARefusal) {
  int looks = 0;
  MemoryBudget memory(kPlenty, workers_, [&] { return ++looks < 3 ? kPlenty : 64 * kMiB; });
  EXPECT_THAT(Refusal(memory.Allocate(Sizes{64 * kMiB, 64 * kMiB}, 0)),
              AllOf(HasSubstr("needs 128.0 MiB"), HasSubstr("on the machine")));
  EXPECT_EQ(looks, 3);
  EXPECT_EQ(memory.used(), 0);
}

TEST_F(MemoryBudgetTest, AllThatALimitOnAddressSpaceLeavesCanBeAdmitted) {
  MemoryBudget memory(kPlenty, workers_);
  // A thread's first use of the heap reserves an arena, which the limit would count.
  ASSERT_TRUE(memory.Allocate(Sizes{1, 1}, 0).ok());
  const AddressSpaceLimit limit(MemoryBudget::kHeadroom + 64 * kMiB);
  EXPECT_THAT(Refusal(memory.Allocate(Sizes{80 * kMiB, 0}, 0)), HasSubstr("on the machine"));
  EXPECT_EQ(memory.Allocate(Sizes{56 * kMiB, 0}, 0).status(), absl::OkStatus());
}

TEST_F(MemoryBudgetTest, AMappingThatTheKernelRefusesIsRefunded) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  MemoryBudget memory(kMost, workers_, [] { return kMost; });
  EXPECT_THAT(Refusal(memory.Allocate(Sizes{kMiB, kMost / 2}, 0)), HasSubstr("kernel refused"));
  EXPECT_EQ(memory.used(), 0);
}

TEST_F(MemoryBudgetTest, AbsurdSizesDoNotWrapAround) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  EXPECT_THAT(Refusal(memory_.Allocate(Sizes{kMost, kMost}, kMost)), HasSubstr("8.0 EiB"));
  EXPECT_TRUE(absl::IsInvalidArgument(memory_.Allocate(Sizes{-1, 0}, 0).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(memory_.Allocate(Sizes{0, 0}, -1).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(memory_.Allocate(Sizes{1, 1, 1}, 0).status()));
  EXPECT_EQ(memory_.used(), 0);
}

TEST_F(MemoryBudgetTest, ConcurrentRequestsShareTheBudget) {
  constexpr int kThreads = 8;
  std::latch answered(kThreads);
  std::atomic<int> admitted = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const auto block = memory_.Allocate(Sizes{2 * kMiB, 2 * kMiB}, 26 * kMiB);
      if (block.ok()) ++admitted;
      answered.arrive_and_wait();
    });
  }
  threads.clear();
  EXPECT_EQ(admitted, 3);
  EXPECT_EQ(memory_.used(), 0);
}

TEST_F(MemoryBudgetTest, TheDefaultBudgetLeavesRoomWithinTheLimits) {
  const AddressSpaceLimit limit(512 * kMiB);
  EXPECT_GT(DefaultBudget(), 128 * kMiB);
  EXPECT_LT(DefaultBudget(), 512 * kMiB - MemoryBudget::kHeadroom);
}

}  // namespace
}  // namespace farstep::server
