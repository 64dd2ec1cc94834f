#include "common/net/grpc_start.h"

#include <grpc/grpc.h>
#include <grpc/support/cpu.h>

#include <algorithm>
#include <mutex>

#include "common/base/resources.h"
#include "common/base/status.h"

namespace farstep {

absl::Status StartGrpc() {
  static std::mutex mutex;
  static grpc_channel* idle_channel = nullptr;
  const std::scoped_lock lock(mutex);
  if (idle_channel != nullptr) return absl::OkStatus();
  // gRPC aborts without descriptors for its poller, and does not notice a thread that has failed to
  // start. It has a pool sized by the cores, and six threads for timers and executors.
  const int pool = std::clamp(static_cast<int>(gpr_cpu_num_cores()), 2, 32);
  FARSTEP_RETURN_IF_ERROR(CheckSpareDescriptors(8));
  FARSTEP_RETURN_IF_ERROR(CheckSpareThreads(pool + 6));
  // Neither is ever released: a shutdown waits without end for a thread that gRPC has wanted since,
  // and has not got. The pool lasts for as long as any channel does.
  grpc_init();
  idle_channel = grpc_lame_client_channel_create("", GRPC_STATUS_UNAVAILABLE, "unused");
  return absl::OkStatus();
}

}  // namespace farstep
