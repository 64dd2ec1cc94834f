#ifndef FARSTEP_COMMON_NET_UCX_BUFFERS_H_
#define FARSTEP_COMMON_NET_UCX_BUFFERS_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/mutex.h"
#include "common/base/pinnable.h"
#include "common/net/ucx/session.h"

namespace farstep::ucx {

// Buffers of kMaxPayloadBytes, each registered once, when it is first needed. Thread-safe.
class Buffers {
 public:
  struct Buffer {
    ~Buffer();

    std::byte* data = nullptr;
    std::shared_ptr<void> registration;
    std::optional<Pinnable> pinnable;  // A frame's worth.
    // A transfer has failed, so the peer may yet reach for this address. It must find nothing
    // there, and never another call's bytes.
    bool spoilt = false;
  };
  struct GiveBack {
    void operator()(Buffer* buffer) const { pool->Give(std::unique_ptr<Buffer>(buffer)); }
    Buffers* pool;
  };
  using Lease = std::unique_ptr<Buffer, GiveBack>;

  // At most `most` exist at once, and `kept` of them idle.
  Buffers(std::shared_ptr<Context> context, int most, int kept)
      : context_(std::move(context)), most_(most), kept_(kept) {}

  absl::StatusOr<Lease> Take(const GiveUp& give_up);

 private:
  void Give(std::unique_ptr<Buffer> buffer);

  const std::shared_ptr<Context> context_;
  const int most_;
  const int kept_;
  DeferredUnpins spoilt_;
  Mutex mutex_;
  CondVar given_;
  std::vector<std::unique_ptr<Buffer>> idle_ ABSL_GUARDED_BY(mutex_);
  int leased_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace farstep::ucx

#endif  // FARSTEP_COMMON_NET_UCX_BUFFERS_H_
