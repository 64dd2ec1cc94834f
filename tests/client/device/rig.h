// A trainer that uses the CUDA runtime, so that tests run alike on a simulated GPU and a real one.

#ifndef FARSTEP_TESTS_CLIENT_DEVICE_RIG_H_
#define FARSTEP_TESTS_CLIENT_DEVICE_RIG_H_

#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "farstep/job.h"
#include "tests/client/cluster.h"
#include "tests/client/device/bytes.h"
#include "tests/statuses.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace farstep::client {

// Several frames of fp32 for each of two servers, and a ragged end.
inline constexpr int64_t kElements = 9 * kChunkElements + 3;

// A trainer's use of GPU 0. Its memory lasts as long as the rig.
class Rig {
 public:
  // Stream 0 is the default stream. None waits for another.
  static constexpr int kStreams = 3;

  Rig();
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  // Empty if the rig can be used here.
  const std::string& obstacle() const { return obstacle_; }

  std::byte* Allocate(int64_t bytes, int gpu = 0);
  // These two act at once, whatever the streams hold.
  void Put(std::byte* to, const Bytes& bytes);
  Bytes Get(const std::byte* from, int64_t bytes);

  Gpu On(int stream) const { return {0, streams_.at(stream)}; }
  // The stream goes on once `work` has returned.
  void Enqueue(int stream, std::function<void()> work);
  void Stall(int stream, std::chrono::milliseconds time);
  void Copy(int stream, std::byte* to, const std::byte* from, int64_t bytes);
  void Synchronize(int stream);

 private:
  void CopyNow(void* to, const void* from, size_t bytes);

  std::string obstacle_;
  // The default stream, the trainer's others, and one for Put and Get.
  std::array<CUstream_st*, kStreams + 1> streams_{};
  std::vector<void*> allocations_;
};

class RigTest : public testing::Test {
 protected:
  void SetUp() override;

  // A job on servers of its own in this process. `wrap` stands between the job and each of them.
  using Wrap = std::function<std::shared_ptr<Endpoint>(std::shared_ptr<Endpoint>)>;
  static std::unique_ptr<Job> OpenJob(JobOptions options = {}, int servers = 2,
                                      const Wrap& wrap = {});
  // The same, with GPU 0 reserved and one fp32 tensor.
  static std::unique_ptr<Job> OpenWithTensor(int64_t elements, JobOptions options = {},
                                             int servers = 2, const Wrap& wrap = {});
  static std::unique_ptr<Job> WithTensor(std::unique_ptr<Job> job, int64_t elements);

  std::byte* OnGpu(const Bytes& bytes);
  std::byte* Filled(int64_t elements, float value);
  // Of tensor 0, which is fp32.
  static std::vector<float> StateOf(Job& job, State state);
  std::vector<float> FloatsAt(const std::byte* address, int64_t elements);

  // One step with a positive gradient takes a weight from 1 to 0.9.
  const StepOptions step_options{.groups = {{.lr = 0.1, .weight_decay = 0}}};
  const std::vector<Update> update = {{.tensor = 0}};
  Rig rig;
};

// Each program instantiates it with the transports that it can count on.
class GpuTransportTest : public RigTest, public testing::WithParamInterface<Wire> {};

// Prints only the first element that is off.
testing::AssertionResult AllNear(const std::vector<float>& values, float expected);

}  // namespace farstep::client

#endif  // FARSTEP_TESTS_CLIENT_DEVICE_RIG_H_
