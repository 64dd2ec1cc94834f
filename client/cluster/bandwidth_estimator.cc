#include "client/cluster/bandwidth_estimator.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/delta.h"

namespace farstep::client {
namespace {

double InSeconds(Clock::duration time) {
  return std::max(std::chrono::duration<double>(time).count(), 1e-9);
}

double MeasureCoder() {
  constexpr int64_t kWeights = 16 * kernels::kDeltaBlock;
  std::vector<uint16_t> before(kWeights);
  std::vector<uint16_t> after(kWeights);
  for (int64_t i = 0; i < kWeights; i += 5) after[i] = 1;
  std::vector<std::byte> room(kernels::MostDeltaBytes(kWeights));
  Clock::duration best = Clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    std::ranges::fill(before, 0);
    const Clock::time_point start = Clock::now();
    const kernels::Delta delta(
        room.data(), kernels::EncodeDelta(before.data(), after.data(), kWeights, room.data()));
    if (kernels::CheckDelta(delta, kernels::DeltaBlocks(kWeights))) {
      kernels::ApplyDelta(delta, 0, kWeights, before.data());
    }
    best = std::min(best, Clock::now() - start);
  }
  return 2 * kWeights / InSeconds(best);
}

}  // namespace

void BandwidthEstimator::Begin(Clock::time_point now) {
  const MutexLock lock(mutex_);
  if (under_way_++ == 0) since_ = now;
}

void BandwidthEstimator::End(Clock::time_point now, int64_t bytes) {
  const MutexLock lock(mutex_);
  --under_way_;
  busy_ += now - since_;
  since_ = now;
  bytes_ += bytes;
  if (bytes_ < kSampleBytes) return;
  // Frames that share the link end in bursts, so one sample says little.
  const double sample = InSeconds(busy_) / static_cast<double>(bytes_);
  rate_ = 1 / (rate_ ? 0.875 / *rate_ + 0.125 * sample : sample);
  busy_ = {};
  bytes_ = 0;
}

std::optional<double> BandwidthEstimator::BytesPerSecond() const {
  const MutexLock lock(mutex_);
  return rate_;
}

void BandwidthEstimator::Answered(Clock::duration after) {
  const MutexLock lock(mutex_);
  round_trip_ = std::min(round_trip_, after);
}

double BandwidthEstimator::BytesInFlight(double assumed_rate) const {
  const MutexLock lock(mutex_);
  if (round_trip_ == Clock::duration::max()) return 0;
  return rate_.value_or(assumed_rate) * InSeconds(round_trip_);
}

double CoderBytesPerSecond() {
  static const double kRate = MeasureCoder();
  return kRate;
}

}  // namespace farstep::client
