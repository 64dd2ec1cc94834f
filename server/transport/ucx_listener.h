#ifndef FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_
#define FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_

#include <map>
#include <memory>
#include <string>

#include "common/base/mutex.h"
#include "common/net/ucx/buffers.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/transport/admission_control.h"

namespace farstep::server {

// Serves frames over the sessions of common/net/ucx/session.h. A frame waits at its sender until
// AdmissionControl has room for it. No call of Tether may be running at destruction. Thread-safe.
class UcxListener {
 public:
  // The references outlive the listener.
  UcxListener(std::shared_ptr<ucx::Context> context, Endpoint& endpoint,
              AdmissionControl& admission);
  ~UcxListener();

  // `read_only` holds for every frame of the session, whoever tethers it.
  absl::Status Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply, bool read_only);
  absl::Status Tether(const v1::TetherRequest& request, const Call& call);

 private:
  class Connection;

  const std::shared_ptr<ucx::Context> context_;
  Endpoint& endpoint_;
  AdmissionControl& admission_;
  ucx::Buffers buffers_;
  std::atomic<int> connections_ = 0;

  Mutex mutex_;
  // Those whose Tether has yet to come, by key.
  std::map<std::string, std::unique_ptr<Connection>> expected_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_UCX_LISTENER_H_
