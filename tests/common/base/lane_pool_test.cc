#include "common/base/lane_pool.h"

#include <atomic>
#include <future>
#include <set>

#include "tests/statuses.h"

namespace farstep {
namespace {

TEST(LanePoolTest, ManyQueuesShareAFewThreadsAndEachKeepsItsOrder) {
  constexpr int kTasks = 5;
  const int queues = 4 * CallThreads();
  Mutex mutex;
  std::set<std::thread::id> threads;
  std::vector<std::vector<int>> done(queues);
  {
    LanePool pool;
    for (int task = 0; task < kTasks; ++task) {
      for (int queue = 0; queue < queues; ++queue) {
        ASSERT_OK(pool.Add(queue, 1, [&, queue, task] {
          const MutexLock lock(mutex);
          threads.insert(std::this_thread::get_id());
          done[queue].push_back(task);
        }));
      }
    }
  }
  EXPECT_LE(std::ssize(threads), CallThreads());
  for (const std::vector<int>& own : done) EXPECT_EQ(own, (std::vector{0, 1, 2, 3, 4}));
}

TEST(LanePoolTest, AQueueThatStallsTakesOnlyItsLanes) {
  std::promise<void> other_ran;
  const std::shared_future<void> stall = other_ran.get_future();
  std::atomic<int> begun = 0;
  int begun_by_then = 0;
  {
    LanePool pool;
    for (int task = 0; task < 2 * CallThreads(); ++task) {
      ASSERT_OK(pool.Add(0, 3, [&] {
        ++begun;
        stall.wait();
      }));
    }
    ASSERT_OK(pool.Add(1, 1, [&] {
      begun_by_then = begun;
      other_ran.set_value();
    }));
  }
  EXPECT_LE(begun_by_then, 3);
  EXPECT_EQ(begun, 2 * CallThreads());
}

}  // namespace
}  // namespace farstep
