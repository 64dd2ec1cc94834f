#ifndef FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_
#define FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "client/base/batch.h"
#include "client/cluster/server_client.h"
#include "farstep/job.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

// How long a call that may well be lost is tried.
inline constexpr std::chrono::seconds kBriefly{2};

using Descriptions = std::vector<v1::DescribeReply>;

// The given one, or else this host and process.
std::string LabelOf(const JobOptions& options);

// A job's servers as one rank sees them, and where the job stands on them. Not thread-safe.
class ServerGroup {
 public:
  // A task for one server. It runs on another thread, and should end soon once the batch has
  // failed.
  using Task = std::function<absl::Status(int server, const Batch& batch)>;

  // `options` has a way to connect, and outlives the server group.
  ServerGroup(const JobOptions& options, const std::vector<std::string>& addresses);
  // `join_info` lists the servers in the job's order. Without an epoch it is an operator's.
  ServerGroup(const JobOptions& options, const v1::JoinInfo& join_info)
      : ServerGroup(options, std::vector(join_info.servers().begin(), join_info.servers().end())) {
    join_info_ = join_info;
  }
  ~ServerGroup();

  int size() const { return static_cast<int>(clients_.size()); }
  ServerClient& client(int server) { return *clients_[server]; }
  const JobOptions& options() const { return options_; }
  Clock::duration timeout() const { return Seconds(options_.timeout); }

  // Runs the task for the first `servers` servers at once, and waits.
  absl::Status OnFirst(int servers, const Task& task, bool interruptible = true);

  // Sends each server `request`, with its stamp and after adjust(server, request).
  template <typename Reply, typename Request>
  absl::StatusOr<std::vector<Reply>> Broadcast(
      const Request& request, Clock::duration timeout,
      const std::function<void(int, std::type_identity_t<Request>&)>& adjust = nullptr) {
    std::vector<Reply> replies(size());
    const absl::Status status = OnFirst(size(), [&](int server, const Batch& batch) {
      Request stamped = request;
      if constexpr (requires { stamped.stamp(); }) *stamped.mutable_stamp() = Stamp(server);
      if (adjust) adjust(server, stamped);
      return client(server).Invoke({.request = stamped,
                                    .reply = replies[server],
                                    .deadline = Clock::now() + timeout,
                                    .cancelled = [&] { return batch.failed(); }});
    });
    if (!status.ok()) return status;
    return replies;
  }

  // For news that a server can do without: it reaches those that answer at once. Unlike a broadcast
  // it is not cut short by one dead server, or by an interrupt.
  template <typename Reply, typename Request>
  absl::Status Tell(const Request& request) {
    const auto deadline = Clock::now() + std::min<Clock::duration>(timeout(), kBriefly);
    return OnEach([&](int server) {
      Request stamped = request;
      *stamped.mutable_stamp() = Stamp(server);
      Reply reply;
      return client(server).Invoke({.request = stamped, .reply = reply, .deadline = deadline});
    });
  }

  // How many frames the links can have under way in one direction. It calls each server, and takes
  // one that does not answer at once for a near one.
  int MeasureFramesUnderWay();

  // Also refuses a server that is listed twice.
  absl::StatusOr<Descriptions> Describe();
  // Makes the join info's job, as a successor if there is a `move`.
  absl::Status Create(const v1::Move* move = nullptr);
  // Removes it from the servers that answer at once.
  void Abandon();

  v1::Stamp Stamp(int server) const;
  // Makes the join info, with a new epoch of this number.
  void Address(const Descriptions& descriptions, uint64_t job, uint64_t epoch);
  const v1::JoinInfo& join_info() const { return join_info_; }

  // Keeps the job alive on every server, from threads of its own, until Leave. May be repeated.
  absl::Status Hold();
  // Tells the servers that can be reached at once.
  void Leave(const std::string& reason, bool finished = false);

  uint64_t attempt = 0;
  uint64_t version = 0;
  uint64_t revision = 0;      // Of the leader's last registration.
  uint64_t snapshot = 0;      // The leader's last.
  uint64_t publications = 0;  // That the leader has made.

 private:
  // Returns the first server's error, of those that have one.
  absl::Status OnEach(const std::function<absl::Status(int server)>& task);

  const JobOptions& options_;
  std::vector<std::unique_ptr<ServerClient>> clients_;
  v1::JoinInfo join_info_;
  std::atomic<bool> left_ = false;
  std::vector<std::thread> holders_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_
