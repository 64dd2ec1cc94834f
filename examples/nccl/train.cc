// Data-parallel training on all visible GPUs, with NCCL among them and one thread for each. In a
// step the ranks reduce-scatter, push and pull only their own partitions, and all-gather.
//
//   farstep serve --listen 127.0.0.1:7070 &
//   train_nccl 127.0.0.1:7070 [HOST:PORT ...]

#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "examples/nccl/model.h"
#include "farstep/job.h"

namespace {

// Whole chunks, so that no two ranks share one.
constexpr int64_t kPartition = 8 * farstep::kChunkElements;
constexpr int64_t kWidth = farstep::SizeOf(farstep::Dtype::kBf16);
constexpr int kSteps = 100;
constexpr int kNoGpu = 77;

// Ends the process, since the other ranks would wait for this one in a collective.
[[noreturn]] void Fail(int gpu, const char* what, const std::string& why) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::string physical = visible == nullptr ? std::to_string(gpu) : visible;
  for (int i = 0; visible != nullptr && i < gpu; ++i) physical.erase(0, physical.find(',') + 1);
  std::fprintf(stderr, "cuda:%d (physical GPU %s): %s: %s\n", gpu,
               physical.substr(0, physical.find(',')).c_str(), what, why.c_str());
  std::fflush(stdout);
  std::_Exit(1);
}

void Check(int gpu, const char* what, cudaError_t result) {
  if (result != cudaSuccess) Fail(gpu, what, cudaGetErrorString(result));
}

void Check(int gpu, const char* what, ncclResult_t result) {
  if (result != ncclSuccess) Fail(gpu, what, ncclGetErrorString(result));
}

void Check(int gpu, const char* what, const absl::Status& status) {
  if (!status.ok()) Fail(gpu, what, status.ToString());
}

#define CHECK_CALL(call) Check(rank_, #call, call)

// What the ranks tell each other at the start. Processes would use MPI or a file for it.
struct Rendezvous {
  ncclUniqueId nccl{};
  std::promise<std::string> join_info;
  const std::shared_future<std::string> told = join_info.get_future().share();
};

class Rank {
 public:
  // Takes all of its GPU memory, so that none is asked for inside a step.
  Rank(int rank, int ranks, const std::vector<std::string>& servers, Rendezvous& rendezvous)
      : rank_(rank), ranks_(ranks), size_(ranks * kPartition) {
    CHECK_CALL(cudaSetDevice(rank));
    CHECK_CALL(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CHECK_CALL(cudaMalloc(&weights_, size_ * kWidth));
    CHECK_CALL(cudaMalloc(&gradients_, size_ * kWidth));
    CHECK_CALL(cudaMalloc(&loss_, sizeof(float)));
    CHECK_CALL(cudaMemsetAsync(weights_, 0, size_ * kWidth, stream_));
    // The first launch loads the kernel, which could otherwise wait for a running collective.
    CHECK_CALL(Backward(weights_, size_, 0, gradients_, static_cast<float*>(loss_), stream_));

    const auto broadcast = [rank, &rendezvous](const std::string& mine) {
      if (rank == 0) rendezvous.join_info.set_value(mine);
      return std::shared_future(rendezvous.told).get();
    };
    auto job = farstep::Job::Open({.servers = servers,
                                   .rank = rank,
                                   .ranks = ranks,
                                   .broadcast = broadcast,
                                   .ring_slots = farstep::kRingSlotsByLink});
    CHECK_CALL(job.status());
    job_ = *std::move(job);
    CHECK_CALL(job_->ReserveGpu(rank));
    const auto ids = job_->Add({{.name = "w", .shape = {size_}, .dtype = farstep::Dtype::kBf16}});
    CHECK_CALL(ids.status());
    tensor_ = (*ids)[0];

    // NCCL takes its buffers at the first use of each collective.
    CHECK_CALL(ncclCommInitRank(&comm_, ranks, rendezvous.nccl, rank));
    ReduceScatter();
    AllGather();
    Synchronize();
  }

  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  ~Rank() {
    Synchronize();
    CHECK_CALL(ncclCommDestroy(comm_));
    CHECK_CALL(job_->Close(/*remove=*/false));
    for (void* memory : {weights_, gradients_, loss_}) CHECK_CALL(cudaFree(memory));
    CHECK_CALL(cudaStreamDestroy(stream_));
  }

  // Returns the loss before the step.
  float Step(int step) {
    CHECK_CALL(cudaMemsetAsync(loss_, 0, sizeof(float), stream_));
    CHECK_CALL(Backward(weights_, size_, step * ranks_ + rank_, gradients_,
                        static_cast<float*>(loss_), stream_));
    ReduceScatter();

    // Both start once the stream gets here. Commit waits for them, and reports their errors.
    const farstep::Buffer weights = Partition(weights_);
    const farstep::Buffer gradients = Partition(gradients_);
    job_->AdoptEdits({&weights, 1});
    job_->Push({&gradients, 1}, /*sum=*/false);
    const farstep::Update update{.tensor = tensor_, .scale = 1.0 / ranks_};
    const farstep::AdamOptions adam{.lr = 0.05 * (kSteps - step) / kSteps, .weight_decay = 0};
    const auto result = job_->Commit({&update, 1}, {.groups = {adam}, .max_grad_norm = 100});
    CHECK_CALL(result.status());
    if (!result->skipped) {
      CHECK_CALL(job_->Pull({&weights, 1}, /*guard=*/false).Wait());
      AllGather();
    }

    Synchronize();
    float loss = 0;
    CHECK_CALL(cudaMemcpy(&loss, loss_, sizeof(float), cudaMemcpyDeviceToHost));
    return loss;
  }

 private:
  farstep::Buffer Partition(void* whole) const {
    return {.tensor = tensor_,
            .data = static_cast<std::byte*>(whole) + rank_ * kPartition * kWidth,
            .region = farstep::Region{.offset = rank_ * kPartition, .run = kPartition},
            .gpu = farstep::Gpu{.index = rank_, .stream = stream_}};
  }

  // Both are in place.
  void ReduceScatter() {
    CHECK_CALL(ncclReduceScatter(gradients_, Partition(gradients_).data, kPartition, ncclBfloat16,
                                 ncclSum, comm_, stream_));
  }

  void AllGather() {
    CHECK_CALL(ncclAllGather(Partition(weights_).data, weights_, kPartition, ncclBfloat16, comm_,
                             stream_));
  }

  // A collective that fails after its launch never ends, and says so only when it is asked.
  void Synchronize() {
    while (cudaStreamQuery(stream_) == cudaErrorNotReady) {
      ncclResult_t collectives = ncclSuccess;
      CHECK_CALL(ncclCommGetAsyncError(comm_, &collectives));
      CHECK_CALL(collectives);
      std::this_thread::yield();
    }
    CHECK_CALL(cudaStreamSynchronize(stream_));
  }

  const int rank_;
  const int ranks_;
  const int64_t size_;
  cudaStream_t stream_ = nullptr;
  ncclComm_t comm_ = nullptr;
  void* weights_ = nullptr;
  void* gradients_ = nullptr;
  void* loss_ = nullptr;
  std::unique_ptr<farstep::Job> job_;
  int tensor_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("usage: train_nccl HOST:PORT [HOST:PORT ...]\n", stderr);
    return 2;
  }
  int gpus = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&gpus); error != cudaSuccess) {
    std::fprintf(stderr, "train_nccl needs a CUDA GPU: %s\n", cudaGetErrorString(error));
    return kNoGpu;
  }
  const std::vector<std::string> servers(argv + 1, argv + argc);
  Rendezvous rendezvous;
  Check(0, "ncclGetUniqueId", ncclGetUniqueId(&rendezvous.nccl));

  std::vector<std::jthread> threads;
  threads.reserve(gpus);
  for (int gpu = 0; gpu < gpus; ++gpu) {
    threads.emplace_back([&, gpu] {
      Rank rank(gpu, gpus, servers, rendezvous);
      for (int step = 0; step <= kSteps; ++step) {
        const float loss = rank.Step(step);
        if (gpu == 0 && step % 20 == 0) std::printf("step %3d  loss %9.6f\n", step, loss);
      }
    });
  }
  return 0;
}
