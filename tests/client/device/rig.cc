#include "tests/client/device/rig.h"

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdlib>
#include <map>
#include <thread>

#include "server/server.h"

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

namespace farstep::client {

Rig::Rig() {
  if (const cudaError_t error = cudaSetDevice(0); error != cudaSuccess) {
    obstacle_ = std::string("needs a CUDA GPU: ") + cudaGetErrorString(error);
    // Where PyTorch sees a GPU, a skip would hide a driver that is too old for this build.
    if (std::getenv("FARSTEP_TEST_REQUIRE_GPU") != nullptr) ADD_FAILURE() << obstacle_;
    return;
  }
  for (int i = 1; i <= kStreams; ++i) {
    EXPECT_CUDA(cudaStreamCreateWithFlags(&streams_[i], cudaStreamNonBlocking));
  }
}

Rig::~Rig() {
  if (!obstacle_.empty()) return;
  for (int stream = 0; stream < kStreams; ++stream) Synchronize(stream);
  for (void* memory : allocations_) EXPECT_CUDA(cudaFree(memory));
  for (int i = 1; i <= kStreams; ++i) EXPECT_CUDA(cudaStreamDestroy(streams_[i]));
}

std::byte* Rig::Allocate(int64_t bytes, int gpu) {
  EXPECT_CUDA(cudaSetDevice(gpu));
  EXPECT_CUDA(cudaMalloc(&allocations_.emplace_back(), bytes));
  EXPECT_CUDA(cudaSetDevice(0));
  return static_cast<std::byte*>(allocations_.back());
}

void Rig::Put(std::byte* to, const Bytes& bytes) { CopyNow(to, bytes.data(), bytes.size()); }

Bytes Rig::Get(const std::byte* from, int64_t bytes) {
  Bytes result(bytes);
  CopyNow(result.data(), from, bytes);
  return result;
}

void Rig::Enqueue(int stream, std::function<void()> work) {
  using Work = std::function<void()>;
  const auto run = [](void* owned) { (*std::unique_ptr<Work>(static_cast<Work*>(owned)))(); };
  EXPECT_CUDA(cudaLaunchHostFunc(streams_[stream], run, new Work(std::move(work))));
}

void Rig::Stall(int stream, std::chrono::milliseconds time) {
  Enqueue(stream, [time] { std::this_thread::sleep_for(time); });
}

void Rig::Copy(int stream, std::byte* to, const std::byte* from, int64_t bytes) {
  EXPECT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, streams_[stream]));
}

void Rig::Synchronize(int stream) { EXPECT_CUDA(cudaStreamSynchronize(streams_[stream])); }

void Rig::CopyNow(void* to, const void* from, size_t bytes) {
  EXPECT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, streams_[kStreams]));
  Synchronize(kStreams);
}

testing::AssertionResult AllNear(const std::vector<float>& values, float expected) {
  if (values.empty()) return testing::AssertionFailure() << "there are no elements";
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::abs(values[i] - expected) <= 1e-5 * std::abs(expected)) continue;
    return testing::AssertionFailure() << "element " << i << " is " << values[i];
  }
  return testing::AssertionSuccess();
}

void RigTest::SetUp() {
  if (!rig.obstacle().empty()) GTEST_SKIP() << rig.obstacle();
}

std::unique_ptr<Job> RigTest::OpenJob(JobOptions options, int servers, const Wrap& wrap) {
  std::map<std::string, std::shared_ptr<Endpoint>> endpoints;
  for (int i = 0; i < servers; ++i) {
    const std::shared_ptr<Endpoint> server =
        std::make_shared<server::Server>(server::ServerOptions{.memory = 1 << 30, .threads = 3});
    options.servers.push_back("embedded:" + std::to_string(i + 1));
    endpoints[options.servers.back()] = wrap ? wrap(server) : server;
  }
  options.connect = [endpoints](const std::string& address) { return endpoints.at(address); };
  options.timeout = std::min(options.timeout, 30.0);
  return Job::Open(std::move(options)).value();
}

std::unique_ptr<Job> RigTest::OpenWithTensor(int64_t elements, JobOptions options, int servers,
                                             const Wrap& wrap) {
  return WithTensor(OpenJob(std::move(options), servers, wrap), elements);
}

std::unique_ptr<Job> RigTest::WithTensor(std::unique_ptr<Job> job, int64_t elements) {
  EXPECT_OK(job->ReserveGpu(0));
  EXPECT_OK(job->Add({{.name = "w", .shape = {elements}, .dtype = Dtype::kFp32}}));
  return job;
}

std::byte* RigTest::OnGpu(const Bytes& bytes) {
  std::byte* address = rig.Allocate(std::ssize(bytes));
  rig.Put(address, bytes);
  return address;
}

std::byte* RigTest::Filled(int64_t elements, float value) {
  return OnGpu(BytesOf(std::vector<float>(elements, value)));
}

std::vector<float> RigTest::StateOf(Job& job, State state) {
  std::vector<float> values(job.tensors()[0].shape[0]);
  EXPECT_OK(job.Read(state, {{{0, values.data()}}}).Wait());
  return values;
}

std::vector<float> RigTest::FloatsAt(const std::byte* address, int64_t elements) {
  std::vector<float> values(elements);
  std::memcpy(values.data(), rig.Get(address, 4 * elements).data(), 4 * elements);
  return values;
}

}  // namespace farstep::client
