// A GPU's frames on each transport, against the same steps from host memory.

#include <deque>

#include "tests/client/device/rig.h"
#include "tests/server/spill/spilling.h"

namespace farstep::client {
namespace {

// One model, which takes the same steps on the GPU and on the host.
class Twins {
 public:
  Twins(Rig& rig, const JobOptions& options)
      : rig_(rig), on_host_(OpenReference(options.gradients)), on_gpu_(Job::Open(options).value()) {
    std::vector<TensorSpec> specs = {{"large", {kElements}, Dtype::kBf16}};
    for (int i = 0; i < 20; ++i) {
      specs.push_back({std::to_string(i), {1 + 37 * i * i}, static_cast<Dtype>(1 + i % 3)});
    }
    EXPECT_OK(on_gpu_->ReserveGpu(0));
    EXPECT_OK(on_gpu_->Add(specs));
    EXPECT_OK(on_host_->Add(specs));
    for (int id = 0; id < std::ssize(specs); ++id) {
      const int64_t bytes = specs[id].shape[0] * SizeOf(specs[id].dtype);
      weights_.push_back(RandomBytes(bytes, id));
      gpu_weights_.push_back({id, rig.Allocate(bytes), std::nullopt, rig.On(1)});
      gpu_gradients_.push_back({id, rig.Allocate(bytes), std::nullopt, rig.On(1)});
      rig.Put(static_cast<std::byte*>(gpu_weights_.back().data), weights_.back());
    }
  }

  Job* operator->() { return on_gpu_.get(); }

  // Every second step guards its pull, and the later passes of a step are summed.
  void Step(int passes = 1) {
    SCOPED_TRACE(testing::Message() << "step " << ++steps_);
    std::vector<Buffer> weights;
    std::vector<Update> updates;
    for (const Buffer& buffer : gpu_weights_) {
      weights.push_back({buffer.tensor, weights_[buffer.tensor].data()});
      updates.push_back({buffer.tensor});
    }
    ASSERT_OK(on_host_->AdoptEdits(weights).Wait());
    ASSERT_OK(on_gpu_->AdoptEdits(gpu_weights_).Wait());
    for (int pass = 0; pass < passes; ++pass) Push(100 * steps_ + pass);
    const StepOptions options{.groups = {{.lr = 1e-6}}, .max_grad_norm = 1};
    const double norm = on_host_->Commit(updates, options).value().grad_norm;
    EXPECT_EQ(on_gpu_->Commit(updates, options).value().grad_norm, norm);
    ASSERT_OK(on_host_->Pull(weights, /*guard=*/false).Wait());
    ASSERT_OK(on_gpu_->Pull(gpu_weights_, /*guard=*/steps_ % 2 == 0).Wait());
    for (const Buffer& buffer : gpu_weights_) {
      const Bytes& expected = weights_[buffer.tensor];
      ASSERT_TRUE(rig_.Get(static_cast<std::byte*>(buffer.data), std::ssize(expected)) == expected)
          << "tensor " << buffer.tensor;
    }
  }

 private:
  std::unique_ptr<Job> OpenReference(Gradients gradients) const {
    JobOptions options = reference_.Options();
    options.gradients = gradients;
    return Job::Open(options).value();
  }

  void Push(int seed) {
    std::deque<Bytes> values;
    std::vector<Buffer> on_host;
    for (const Buffer& buffer : gpu_gradients_) {
      values.push_back(
          RandomBytes(std::ssize(weights_[buffer.tensor]), 100 * seed + buffer.tensor));
      on_host.push_back({buffer.tensor, values.back().data()});
      rig_.Put(static_cast<std::byte*>(buffer.data), values.back());
    }
    ASSERT_OK(on_host_->Push(on_host, /*sum=*/false).Wait());
    ASSERT_OK(on_gpu_->Push(gpu_gradients_, /*sum=*/false).Wait());
  }

  Rig& rig_;
  Cluster reference_{Wire::kInProcess, 1};
  const std::unique_ptr<Job> on_host_;
  const std::unique_ptr<Job> on_gpu_;
  std::deque<Bytes> weights_;
  std::vector<Buffer> gpu_weights_;
  std::vector<Buffer> gpu_gradients_;
  int steps_ = 0;
};

TEST_P(GpuTransportTest, StepsAreThoseOfTheHostWithAndWithoutPinningAndDeltas) {
  const Cluster cluster(GetParam(), 2);
  for (const bool pin : {true, false}) {
    for (const Deltas deltas : {Deltas::kOff, Deltas::kOn}) {
      JobOptions options = cluster.Options();
      options.pin_memory = pin;
      options.deltas = deltas;
      Twins twins(rig, options);
      for (const int passes : {1, 1, 2}) twins.Step(passes);
    }
  }
}

TEST_P(GpuTransportTest, QuantizedStepsAreThoseOfTheHostAlsoWhenFramesAreSentAgain) {
  Cluster cluster(GetParam(), 2);
  for (const Gradients gradients : {Gradients::kInt8, Gradients::kInt4}) {
    JobOptions options = cluster.Options();
    options.gradients = gradients;
    options.pin_memory = gradients == Gradients::kInt4;
    Twins twins(rig, options);
    twins.Step();
    cluster.Inject(0, "Push", Fault::kDropRequest);
    twins.Step(/*passes=*/2);
  }
  EXPECT_EQ(cluster.Fired(), 2);
}

TEST_P(GpuTransportTest, FramesThatAreSentAgainChangeNothing) {
  Cluster cluster(GetParam(), 2);
  Twins twins(rig, cluster.Options());
  twins.Step();
  for (const Fault fault : {Fault::kDropRequest, Fault::kDropReply}) {
    for (const int passes : {1, 2}) {
      cluster.Inject(0, "Push", fault, 2);
      cluster.Inject(1, "Pull", fault, 2);
      twins.Step(passes);
    }
  }
  EXPECT_EQ(cluster.Fired(), 16);
}

TEST_P(GpuTransportTest, StepsGoOnAfterMovesAndBesideASave) {
  const Scratch scratch;
  const Cluster cluster(GetParam(), 2);
  JobOptions options = cluster.Options("run");
  options.deltas = Deltas::kOff;
  const std::vector<std::string> both = options.servers;
  options.servers = {both[0]};
  Twins twins(rig, options);
  twins.Step();
  for (const std::vector<std::string>& servers : {both, {both[1]}}) {
    EXPECT_GT(twins->Move(servers).value(), 0);
    twins.Step();
  }
  const Transfer save = twins->Save(scratch / "saved", "");
  twins.Step();
  EXPECT_OK(save.Wait());
}

TEST_P(GpuTransportTest, StateOnDiskGivesTheSameSteps) {
  const Scratch scratch;
  const auto disk = server::Disk::Open(scratch / "spill", 64 * server::kMiB).value();
  const Cluster cluster(GetParam(), {{.memory = 16 * server::kMiB, .threads = 2, .spill = disk}});
  JobOptions options = cluster.Options();
  options.deltas = Deltas::kOff;
  Twins twins(rig, options);
  twins.Step();
  twins.Step();
  EXPECT_GT(cluster.Inspect(0).spilled, 0);
}

}  // namespace
}  // namespace farstep::client
