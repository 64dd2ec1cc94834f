#ifndef FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_
#define FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "common/base/mutex.h"
#include "common/base/task_queue.h"
#include "common/net/ucx/buffers.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/transport/admission_control.h"

namespace farstep::server {

// Serves frames over the sessions of common/net/ucx/session.h. A frame waits at its sender until
// AdmissionControl has room for it, and has a thread only then. No call of Tether may be open at
// destruction. Thread-safe.
class UcxListener {
 public:
  // The references outlive the listener.
  UcxListener(std::shared_ptr<ucx::Context> context, Endpoint& endpoint,
              AdmissionControl& admission);
  ~UcxListener();

  // `read_only` holds for every frame of the session, whoever tethers it.
  absl::Status Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply, bool read_only);
  // As Endpoint::Begin. The session and the call end together.
  void Tether(const std::string& key, const Call& call, Endpoint::Done done);

 private:
  class Connection;

  void Sweep();

  const std::shared_ptr<ucx::Context> context_;
  Endpoint& endpoint_;
  AdmissionControl& admission_;
  ucx::Buffers buffers_;
  std::atomic<int> connections_ = 0;

  TaskQueue frames_{kMaxCalls};

  Mutex mutex_;
  CondVar closed_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, std::unique_ptr<Connection>> by_key_ ABSL_GUARDED_BY(mutex_);
  std::thread sweeper_{&UcxListener::Sweep, this};  // Last, since it uses the rest.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_
