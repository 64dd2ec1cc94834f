#ifndef FARSTEP_SERVER_TRANSPORT_SHM_LISTENER_H_
#define FARSTEP_SERVER_TRANSPORT_SHM_LISTENER_H_

#include <deque>
#include <memory>
#include <set>
#include <string>

#include "common/base/mutex.h"
#include "common/net/shm.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/transport/pollers.h"

namespace farstep::server {

// Serves frames over the lanes of common/net/shm.h, with a thread for each. Destruction cancels
// their calls, and waits for them. Thread-safe.
class ShmListener {
 public:
  // `endpoint` outlives the listener.
  static absl::StatusOr<std::unique_ptr<ShmListener>> Open(Endpoint& endpoint);
  ~ShmListener();

  // `read_only` holds for every frame of the lane that shows the reply's key.
  void Connect(v1::ConnectReply& reply, bool read_only);

 private:
  struct Offer {
    std::string key;
    std::string proof;
    Clock::time_point expiry;
    bool read_only = true;
  };

  ShmListener(Endpoint& endpoint, std::string name, Descriptor socket);
  // False once the listener is closing.
  bool AcceptOne();
  // It has no proof if the key is wrong.
  Offer TakeOffer(const std::string& key);
  void Serve(ShmLane& lane);

  Endpoint& endpoint_;
  const std::string name_;
  const Descriptor socket_;
  Pollers pollers_;

  Mutex mutex_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Offer> offers_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::set<const ShmLane*> lanes_ ABSL_GUARDED_BY(mutex_);
  int unproven_ ABSL_GUARDED_BY(mutex_) = 0;  // Lanes that have yet to show a key.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_SHM_LISTENER_H_
