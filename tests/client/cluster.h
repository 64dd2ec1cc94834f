// Servers in the test's own process, and a small trainer to use them.

#ifndef FARSTEP_TESTS_CLIENT_CLUSTER_H_
#define FARSTEP_TESTS_CLIENT_CLUSTER_H_

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "farstep/job.h"
#include "tests/kernels/support.h"

namespace farstep {
namespace server {
struct ServerOptions;
}  // namespace server

// The deadline of a call that is meant to succeed.
inline constexpr std::chrono::seconds kPatience{60};

// UCX runs on its own TCP and shared-memory transports.
enum class Wire : uint8_t { kInProcess, kGrpc, kShm, kUcxTcp, kUcxShm };
inline constexpr std::array kWires = {Wire::kInProcess, Wire::kGrpc, Wire::kShm, Wire::kUcxTcp,
                                      Wire::kUcxShm};
std::string NameOf(Wire wire);
// Also sets UCX_TLS, for the contexts that are opened from now on.
Transport Select(Wire wire);

// Both leave the caller with UNAVAILABLE.
enum class Fault : uint8_t { kDropRequest, kDropReply };
// As the number of times that a fault strikes.
inline constexpr int kAlways = std::numeric_limits<int>::max();

// What one server holds, over all its jobs.
struct Holdings {
  int jobs = 0;
  int64_t step = 0;  // The highest.
  int64_t parameters = 0;
  int64_t memory = 0;
  int64_t spilled = 0;
  int64_t unreplicated = 0;  // As in v1::JobSummary.
};

// A folder that goes with the test.
class Scratch {
 public:
  Scratch();
  ~Scratch();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

// Must outlive its jobs. Thread-safe.
class Cluster {
 public:
  Cluster(Wire transport, int servers, int64_t memory = 256 << 20,
          const std::string& data_dir = "");
  // Each server's options are its own. Only `linked` servers can call each other.
  Cluster(Wire transport, const std::vector<server::ServerOptions>& servers, bool linked = false);
  ~Cluster();

  // With deltas on.
  JobOptions Options(const std::string& name = "", Resume resume = Resume::kNo) const;

  // Applies to the server's next `times` calls of a method such as "Push", in place of any earlier
  // fault of that method.
  void Inject(int server, const std::string& method, Fault fault, int times = 1);
  // The calls that faults have hit so far.
  int Fired() const;
  // Refuses every call until the server is restarted.
  void Kill(int server);
  // Puts an empty server at the same address.
  void Restart(int server);

  Holdings Inspect(int server) const;

 private:
  class Node;
  const Wire transport_;
  std::vector<std::shared_ptr<Node>> nodes_;
};

// A suite that runs on each transport.
using TransportTest = testing::TestWithParam<Wire>;
#define FARSTEP_ON_EACH_TRANSPORT(suite)                       \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(kWires), \
                           [](const auto& info) { return NameOf(info.param); })

using Values = std::vector<double>;

// AdamW with lr 0.1 and no decay. From weights of 1, a first step with a gradient g > 0 gives
// masters of 0.9 and first moments of 0.1 g.
StepOptions Plain(double max_grad_norm = 0);

// Element by element, within `tolerance` times the larger of the expected magnitude and `floor`.
testing::AssertionResult Near(const Values& actual, const Values& expected, double tolerance = 1e-6,
                              double floor = 1);

// Calls `body` with each rank's options, side by side.
void OnRanks(JobOptions options, int ranks, const std::function<void(const JobOptions&)>& body);

// The state of a run without faults, after so many of Trainer::Train's steps.
Values Undisturbed(int steps);

// A job and the weights of its flat tensors. Methods without a status throw on failure.
class Trainer {
 public:
  // A resumed job's weights are loaded.
  explicit Trainer(JobOptions options);

  Job* operator->() { return job_.get(); }

  int Add(const std::string& name, const Values& weights, Dtype dtype = Dtype::kBf16);
  int Add(const TensorSpec& spec);  // With weights of one.
  kernels::Array& weight(int tensor) { return weights_.at(tensor); }

  // The gradients are by tensor, and each tensor's group is its id modulo the number of groups.
  absl::StatusOr<StepResult> Step(const std::map<int, Values>& gradients,
                                  const StepOptions& options = Plain());
  absl::Status Push(int tensor, const Values& gradient, bool sum = false,
                    std::optional<Region> region = {});
  absl::StatusOr<StepResult> Commit(const std::vector<Update>& updates,
                                    const StepOptions& options = Plain());

  // Also pulls the weights.
  absl::Status Load(const std::string& folder);
  // Adds tensors of three and a half chunks, three elements and none.
  void AddModel();
  // Takes steps on that model, whose gradients depend on the step and are clipped.
  void Train(int steps);

  Values Read(State state, int tensor);
  // All arrays of all tensors, end to end.
  Values ReadAll();

 private:
  int Add(const TensorSpec& spec, const Values& weights);
  absl::Status PullAll();

  std::unique_ptr<Job> job_;
  std::map<int, kernels::Array> weights_;
};

}  // namespace farstep

#endif  // FARSTEP_TESTS_CLIENT_CLUSTER_H_
