// For tests that need a GPU that can be watched, slowed and made to fail. In a program that links
// this, each test begins with fresh settings and counts, and fails if it has left a fault or a
// leak.

#ifndef FARSTEP_TESTS_CLIENT_DEVICE_SIMULATION_H_
#define FARSTEP_TESTS_CLIENT_DEVICE_SIMULATION_H_

#include <chrono>
#include <cstdint>
#include <future>
#include <thread>

#include "tests/client/device/rig.h"
#include "tests/simulated_gpu/control.h"

namespace farstep::client {

// Farstep's calls to the driver.
struct Counts {
  int64_t waits = 0;
  int64_t copies = 0;
  int64_t launches = 0;
  int64_t pageable_copies = 0;
};

// Those since the last call, or since the test began.
Counts TakeCounts();

// Holds a stream up until it is opened or destroyed.
class Gate {
 public:
  Gate(Rig& rig, int stream) {
    rig.Enqueue(stream, [opened = opened_.get_future().share()] { opened.wait(); });
  }
  void Open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

// The limit only turns a hang into a failure.
template <typename Condition>
bool Eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  for (; !condition(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace farstep::client

#endif  // FARSTEP_TESTS_CLIENT_DEVICE_SIMULATION_H_
