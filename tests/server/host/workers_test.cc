#include "server/host/workers.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <latch>
#include <string>
#include <thread>
#include <vector>

namespace farstep::server {
namespace {

using testing::Each;
using testing::ElementsAre;

class WorkersTest : public testing::Test {
 protected:
  static void Pretend(const char* topology) { setenv("HWLOC_SYNTHETIC", topology, 1); }

  // Binding calls reach the kernel, which they do not for an ordinary synthetic topology.
  static void PretendAndBind(const char* topology) {
    Pretend(topology);
    setenv("HWLOC_THISSYSTEM", "1", 1);
  }

  void TearDown() override {
    unsetenv("HWLOC_SYNTHETIC");
    unsetenv("HWLOC_THISSYSTEM");
  }
};

std::vector<int> ThreadsByNode(int threads) {
  const Workers workers(threads);
  EXPECT_EQ(workers.threads(), threads);
  std::vector<int> counts(workers.nodes());
  for (int node = 0; node < workers.nodes(); ++node) counts[node] = workers.ThreadsOn(node);
  return counts;
}

// The CPUs that the calling thread may run on.
std::vector<int> Affinity() {
  cpu_set_t mask = {};
  EXPECT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

bool MayUseFirstTwoCpus() {
  const std::vector<int> cpus = Affinity();
  return cpus.size() >= 2 && cpus[1] == 1;
}

TEST_F(WorkersTest, AMachineWithoutNumaIsOneNode) {
  Pretend("core:2 pu:2");
  EXPECT_THAT(ThreadsByNode(7), ElementsAre(7));
}

TEST_F(WorkersTest, ThreadsSpreadOverTheNodes) {
  Pretend("numa:3 pu:4");
  EXPECT_THAT(ThreadsByNode(12), ElementsAre(4, 4, 4));
  EXPECT_THAT(ThreadsByNode(7), ElementsAre(3, 2, 2));
}

TEST_F(WorkersTest, NodesWithoutAThreadAreLeftOut) {
  Pretend("numa:4 pu:4");
  EXPECT_THAT(ThreadsByNode(2), ElementsAre(1, 1));
}

TEST_F(WorkersTest, NodesThatShareCpusGetOnePool) {
  Pretend("pack:2 [numa] [numa] pu:4");
  EXPECT_THAT(ThreadsByNode(8), ElementsAre(4, 4));
}

TEST_F(WorkersTest, EachPoolIsBoundToItsNode) {
  if (!MayUseFirstTwoCpus()) GTEST_SKIP() << "needs CPUs 0 and 1";
  PretendAndBind("numa:2 pu:1");
  std::array<std::vector<int>, 2> cpus;
  {
    Workers workers(2);
    ASSERT_EQ(workers.nodes(), 2);
    for (int node : {0, 1}) workers.Run(node, 1, [&, node](size_t) { cpus[node] = Affinity(); });
  }
  EXPECT_THAT(cpus, ElementsAre(ElementsAre(0), ElementsAre(1)));
}

TEST_F(WorkersTest, NodesOutsideTheAffinityMaskGetNoThreads) {
  if (!MayUseFirstTwoCpus()) GTEST_SKIP() << "needs CPUs 0 and 1";
  PretendAndBind("numa:2 pu:1");
  std::thread([] {
    cpu_set_t second = {};
    CPU_SET(1, &second);
    ASSERT_EQ(sched_setaffinity(0, sizeof(second), &second), 0);
    EXPECT_THAT(ThreadsByNode(4), ElementsAre(4));
  }).join();
}

TEST_F(WorkersTest, EveryTaskRunsOnceBeforeDestructionEnds) {
  std::vector<int> calls(1000);
  {
    Workers workers(4);
    workers.Run(0, calls.size(), [&](size_t i) { ++calls[i]; });
  }
  EXPECT_THAT(calls, Each(1));
}

TEST_F(WorkersTest, ABatchUsesAllOfItsNodesThreadsAtOnce) {
  Pretend("pu:4");
  std::latch together(4);
  std::array<std::thread::id, 4> threads;
  {
    Workers workers(4);
    workers.Run(0, threads.size(), [&](size_t i) {
      threads[i] = std::this_thread::get_id();
      together.arrive_and_wait();
    });
  }
  for (const std::thread::id thread : threads)
    EXPECT_THAT(threads, testing::Contains(thread).Times(1));
}

TEST_F(WorkersTest, BatchesTakeTurnsAndKeepTheirOrder) {
  std::latch queued(1);
  std::string order;
  {
    Workers workers(1);
    workers.Run(0, 1, [&](size_t) { queued.wait(); });
    workers.Run(0, 5, [&](size_t i) { order += "abcde"[i]; });
    workers.Run(0, 2, [&](size_t i) { order += "12"[i]; });
    queued.count_down();
  }
  EXPECT_EQ(order, "a1b2cde");
}

TEST_F(WorkersTest, ATaskIsDestroyedAfterItsCallsAndMayThenQueueMore) {
  Pretend("numa:2 pu:2");
  std::atomic<int> calls = 0;
  int calls_at_destruction = 0;
  {
    Workers workers(4);
    std::shared_ptr<void> on_destruction(nullptr, [&](void*) {
      workers.Run(1, 1, [&, seen = calls.load()](size_t) { calls_at_destruction = seen; });
    });
    workers.Run(0, 100, [&, held = std::move(on_destruction)](size_t) { ++calls; });
  }
  EXPECT_EQ(calls_at_destruction, 100);
}

TEST_F(WorkersTest, AnEmptyBatchIsDroppedAtOnce) {
  Workers workers(1);
  const auto held = std::make_shared<int>();
  workers.Run(0, 0, [held](size_t) { ADD_FAILURE() << "an empty batch ran"; });
  EXPECT_EQ(held.use_count(), 1);
}

}  // namespace
}  // namespace farstep::server
