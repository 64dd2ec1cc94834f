// The native half of kernel.py: state laid out as a server's, and timed passes over it.

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "bench/kernel_roof.h"
#include "farstep/dtype.h"
#include "kernels/cpu/kernels.h"
#include "server/store/chunk.h"

namespace farstep::bench {
namespace {

constexpr int64_t kChunkSize = int64_t{256} * 1024;
constexpr int64_t kHugePage = int64_t{2} << 20;

struct alignas(64) Chunk {
  std::array<float, kChunkSize> master;
  std::array<float, kChunkSize> exp_avg;
  std::array<float, kChunkSize> exp_avg_sq;
  std::array<uint16_t, kChunkSize> slot;
};

kernels::AdamSpans InPlace(Chunk& chunk) {
  return {.size = kChunkSize,
          .gradient = chunk.slot.data(),
          .master = chunk.master.data(),
          .exp_avg = chunk.exp_avg.data(),
          .exp_avg_sq = chunk.exp_avg_sq.data(),
          .weight = chunk.slot.data()};
}

kernels::AdamStep StepOf(int64_t step, double lr = 1e-5) {
  return {.lr = lr,
          .beta1 = 0.9,
          .beta2 = 0.999,
          .eps = 1e-8,
          .weight_decay = 0.01,
          .grad_scale = 0.5,
          .step = step};
}

void Update(Chunk& chunk, int64_t step) { kernels::AdamUpdate(StepOf(step), InPlace(chunk)); }

// A chunk that is ready for a step, with its gradient in the slot.
struct Start {
  std::unique_ptr<Chunk> chunk = std::make_unique<Chunk>();
  int64_t step = 1;
};

// Trains random weights for `steps` steps, on the gradients that `gradient_at(step)` draws.
Start Train(int64_t steps, const std::function<void(int64_t, std::vector<float>&)>& gradient_at) {
  Start start;
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::ranges::generate(start.chunk->master, [&] { return normal(random); });
  std::vector<float> gradient(kChunkSize);
  for (;; ++start.step) {
    gradient_at(start.step, gradient);
    kernels::Narrow(gradient.data(), kChunkSize, Dtype::kBf16, start.chunk->slot.data());
    if (start.step > steps) return start;
    Update(*start.chunk, start.step);
  }
}

Start Ordinary() {
  std::mt19937 random(2);
  std::normal_distribution<float> normal(0, 0.01F);
  return Train(3, [&](int64_t /*step*/, std::vector<float>& gradient) {
    std::ranges::generate(gradient, [&] { return normal(random); });
  });
}

Start Decayed() {
  return Train(1 + 1500, [](int64_t step, std::vector<float>& gradient) {
    std::ranges::fill(gradient, step == 1 ? 1.0F : 0.0F);
  });
}

}  // namespace

// Every case runs on the same pages, so that none is luckier with huge pages than another.
class KernelBench {
 public:
  KernelBench(int64_t parameters, int threads)
      : count_(parameters / kChunkSize), threads_(threads) {
    const size_t bytes = (count_ * sizeof(Chunk) + kHugePage - 1) / kHugePage * kHugePage;
    chunks_.reset(static_cast<Chunk*>(std::aligned_alloc(kHugePage, bytes)));
    if (ok()) madvise(chunks_.get(), bytes, MADV_HUGEPAGE);
  }

  bool ok() const { return chunks_ != nullptr; }

  double TimeUpdate(bool decayed) {
    const Start& start = decayed ? decayed_ : ordinary_;
    return Time(start, [&](Chunk& chunk) { Update(chunk, start.step); });
  }

  double TimeCoded(double lr) {
    const kernels::AdamStep adam = StepOf(ordinary_.step, lr);
    const auto options = std::make_shared<v1::Group>();
    options->set_lr(adam.lr);
    options->set_beta1(adam.beta1);
    options->set_beta2(adam.beta2);
    options->set_eps(adam.eps);
    options->set_weight_decay(adam.weight_decay);
    options->set_decoupled(adam.decoupled);
    options->set_grad_scale(adam.grad_scale);
    const server::UpdateStep step{options, adam.step};
    return Time(ordinary_, [&](Chunk& chunk) {
      server::Chunk(LayoutOf(v1::RULE_ADAM), kChunkSize, Dtype::kBf16,
                    reinterpret_cast<std::byte*>(chunk.master.data()),
                    reinterpret_cast<std::byte*>(chunk.slot.data()))
          .Update(step, /*code=*/true);
    });
  }

  double TimeRoof(int64_t ahead) {
    return Time(ordinary_, [&](Chunk& chunk) { MoveLikeAdam(InPlace(chunk), ahead); });
  }

 private:
  double Time(const Start& start, const std::function<void(Chunk&)>& pass) {
    ForEachChunk([&](Chunk& chunk) { chunk = *start.chunk; });
    const auto begin = std::chrono::steady_clock::now();
    ForEachChunk(pass);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
  }

  void ForEachChunk(const std::function<void(Chunk&)>& visit) {
    std::atomic<int64_t> next = 0;
    std::vector<std::jthread> workers(threads_);
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (int64_t i = next++; i < count_; i = next++) visit(chunks_.get()[i]);
      });
    }
  }

  int64_t count_;
  int threads_;
  Start ordinary_ = Ordinary();
  Start decayed_ = Decayed();
  std::unique_ptr<Chunk, void (*)(void*)> chunks_{nullptr, std::free};
};

extern "C" {

// Null if there is not enough memory. `parameters` is a multiple of the chunk size.
KernelBench* KernelBenchNew(int64_t parameters, int threads) {
  auto bench = std::make_unique<KernelBench>(parameters, threads);
  return bench->ok() ? bench.release() : nullptr;
}

void KernelBenchDelete(KernelBench* bench) { delete bench; }

// These three return the seconds that one pass over all parameters took.
double KernelBenchUpdate(KernelBench* bench, bool decayed) { return bench->TimeUpdate(decayed); }
double KernelBenchCoded(KernelBench* bench, double lr) { return bench->TimeCoded(lr); }
double KernelBenchRoof(KernelBench* bench, int64_t ahead) { return bench->TimeRoof(ahead); }

const char* KernelBenchInstructionSet() {
  static const std::string name(kernels::InstructionSet());
  return name.c_str();
}

}  // extern "C"

}  // namespace farstep::bench
