#ifndef FARSTEP_CLIENT_CLUSTER_HOLDER_H_
#define FARSTEP_CLIENT_CLUSTER_HOLDER_H_

#include <atomic>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "client/cluster/server_client.h"
#include "common/base/mutex.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::client {

// Keeps a rank's Hold calls open, with one thread for all servers. Thread-safe.
class Holder {
 public:
  // Waits until they have ended.
  ~Holder();

  // Opens the call anew whenever its connection breaks. Whatever ends it for good, the job's next
  // call reports.
  absl::Status Add(std::shared_ptr<ServerClient> client, const v1::HoldRequest& request);
  void Cancel() { cancelled_ = true; }

 private:
  struct Hold {
    Hold(std::shared_ptr<ServerClient> client, v1::HoldRequest request, const Holder& holder);

    const std::shared_ptr<ServerClient> client;
    const v1::HoldRequest request;
    v1::HoldReply reply;
    const Call call;
  };

  void Begin(Hold& hold) ABSL_LOCKS_EXCLUDED(mutex_);
  void ReopenUntilCancelled();

  std::atomic<bool> cancelled_ = false;
  Mutex mutex_;
  CondVar changed_;
  std::deque<Hold> holds_ ABSL_GUARDED_BY(mutex_);
  std::vector<Hold*> broken_ ABSL_GUARDED_BY(mutex_);
  int open_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread thread_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_HOLDER_H_
