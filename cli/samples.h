// What `farstep bench` and the benchmarks in C++ send, and how they time it.

#ifndef FARSTEP_CLI_SAMPLES_H_
#define FARSTEP_CLI_SAMPLES_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "absl/status/status.h"

namespace farstep::cli {

class Samples {
 public:
  absl::Status Time(const std::function<absl::Status()>& work) {
    const auto start = std::chrono::steady_clock::now();
    absl::Status status = work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds_.push_back(elapsed.count());
    return status;
  }

  // The first is a warm-up.
  double Median() {
    std::sort(seconds_.begin() + 1, seconds_.end());
    return seconds_[(seconds_.size() + 1) / 2];
  }

 private:
  std::vector<double> seconds_;
};

// Either sign, and magnitudes from 2^-15 to 2^-7, which a link cannot compress away.
inline std::vector<uint16_t> RandomBf16(int64_t size) {
  std::vector<uint16_t> values(size);
  std::minstd_rand random(1);
  for (uint16_t& bits : values) bits = (random() & 0x83FF) | 0x3800;
  return values;
}

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_SAMPLES_H_
