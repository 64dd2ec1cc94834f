#ifndef FARSTEP_CLIENT_DEVICE_PINS_H_
#define FARSTEP_CLIENT_DEVICE_PINS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>

#include "client/device/device.h"
#include "common/base/byte_spans.h"
#include "common/base/mutex.h"
#include "common/base/pinnable.h"

namespace farstep::client {

// The host memory that one rank of a job pins. After the first refusal, by the driver or by the
// bound, there is one warning and nothing more is pinned. Thread-safe.
class Pins {
 public:
  // A quarter of the host's memory.
  static int64_t DefaultBound();

  // `bound` is for the memory that others have offered.
  explicit Pins(bool enabled, int64_t bound = DefaultBound()) : enabled_(enabled), bound_(bound) {}
  ~Pins() { Release(); }

  // Null if it cannot be had.
  Device::Memory Allocate(Device& device, int64_t bytes);

  // Pins the parts until Release, or the end of their offers. Returns the same bytes in as few
  // parts as the driver can copy, or nothing unless all are pinned and they come to at most `most`.
  std::optional<ByteSpans> Pin(Device& device, const ByteSpans& parts, int most);

  // No copy may be under way.
  void Release();

 private:
  bool Hold(Device& device, const std::shared_ptr<Pinnable::Section>& section);
  void Disable(int64_t bytes, const absl::Status& reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  bool enabled_ ABSL_GUARDED_BY(mutex_);
  const int64_t bound_;
  std::set<std::shared_ptr<Pinnable::Section>> held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_PINS_H_
