// The native half of rules.py: timed passes of any rule over state laid out as a server's.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "bench/rules_roof.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/update.h"

namespace farstep::bench {
namespace {

constexpr int64_t kChunk = int64_t{256} * 1024;
// A master, three moments, an average and a slot.
constexpr int64_t kMostChunkBytes = (5 * 4 + 2) * kChunk;

struct Case {
  kernels::Rule rule;
  kernels::MomentFormat format;
  bool average;

  int64_t ChunkBytes() const {
    return (average ? 10 : 6) * kChunk + MomentCount(rule) * MomentBytes(format, kChunk);
  }

  kernels::RuleSpans SpansAt(std::byte* chunk) const {
    kernels::RuleSpans spans{
        .size = kChunk, .master = reinterpret_cast<float*>(chunk), .format = format};
    chunk += 4 * kChunk;
    for (int k = 0; k < MomentCount(rule); ++k, chunk += MomentBytes(format, kChunk))
      spans.moments[k] = chunk;
    if (average) spans.average = reinterpret_cast<float*>(chunk);
    spans.gradient = spans.weight = chunk + (average ? 4 * kChunk : 0);
    return spans;
  }

  kernels::RuleStep StepOf(int64_t step) const {
    return {.rule = rule,
            .lr = 1e-5,
            .weight_decay = 0.01,
            .grad_scale = 0.5,
            .step = step,
            .beta1 = 0.9,
            .beta2 = 0.999,
            .eps = 1e-8,
            .momentum = 0.9,
            .average_decay = 0.999};
  }
};

}  // namespace

// Every case runs on the same pages, so that none is luckier with huge pages than another.
class RulesBench {
 public:
  RulesBench(int64_t parameters, int threads) : count_(parameters / kChunk), threads_(threads) {
    constexpr int64_t kPage = int64_t{2} << 20;
    const int64_t bytes = (count_ * kMostChunkBytes / kPage + 1) * kPage;
    memory_.reset(static_cast<std::byte*>(std::aligned_alloc(kPage, bytes)));
    if (ok()) madvise(memory_.get(), bytes, MADV_HUGEPAGE);
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.01F);
    std::ranges::generate(noise_, [&] { return normal(random); });
  }

  bool ok() const { return memory_ != nullptr; }

  // Gives every chunk the state after a few steps.
  void Prepare(const Case& next) {
    case_ = next;
    std::vector<std::byte> start(case_.ChunkBytes());
    const kernels::RuleSpans spans = case_.SpansAt(start.data());
    std::copy_n(noise_.data(), kChunk, spans.master);
    for (int64_t step = 1; step < kTimedStep; ++step) {
      kernels::Narrow(noise_.data() + step, kChunk, Dtype::kBf16, spans.weight);
      kernels::Update(case_.StepOf(step), spans);
    }
    Time([&](const kernels::RuleSpans& chunk) {
      std::memcpy(chunk.master, start.data(), start.size());
    });
  }

  // Each pass takes the last one's weights for its gradient, which are as ordinary.
  double TimeUpdate() {
    return Time([&](const auto& chunk) { kernels::Update(case_.StepOf(kTimedStep), chunk); });
  }

  double TimeRoof(int64_t ahead) {
    return Time([&](const auto& chunk) { MoveLikeRule(case_.rule, chunk, ahead); });
  }

 private:
  static constexpr int64_t kTimedStep = 4;

  double Time(const std::function<void(const kernels::RuleSpans&)>& pass) {
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
      for (int64_t i = next++; i < count_; i = next++)
        pass(case_.SpansAt(memory_.get() + i * case_.ChunkBytes()));
    };
    const auto begin = std::chrono::steady_clock::now();
    std::vector<std::jthread> workers;
    workers.reserve(threads_);
    for (int i = 0; i < threads_; ++i) workers.emplace_back(work);
    workers.clear();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
  }

  int64_t count_;
  int threads_;
  Case case_{};
  std::vector<float> noise_ = std::vector<float>(kChunk + kTimedStep);
  std::unique_ptr<std::byte, void (*)(void*)> memory_{nullptr, std::free};
};

extern "C" {

// Null if there is not enough memory. `parameters` is a multiple of the chunk size.
RulesBench* RulesBenchNew(int64_t parameters, int threads) {
  auto bench = std::make_unique<RulesBench>(parameters, threads);
  return bench->ok() ? bench.release() : nullptr;
}

void RulesBenchDelete(RulesBench* bench) { delete bench; }

void RulesBenchPrepare(RulesBench* bench, int rule, int format, bool average) {
  bench->Prepare(
      {static_cast<kernels::Rule>(rule), static_cast<kernels::MomentFormat>(format), average});
}

// These two return the seconds that one pass over all parameters took.
double RulesBenchUpdate(RulesBench* bench) { return bench->TimeUpdate(); }
double RulesBenchRoof(RulesBench* bench, int64_t ahead) { return bench->TimeRoof(ahead); }

bool RulesBenchForce(const char* instruction_set) {
  return kernels::ForceInstructionSet(instruction_set);
}

}  // extern "C"

}  // namespace farstep::bench
