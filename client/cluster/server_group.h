#ifndef FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_
#define FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/base/batch.h"
#include "client/cluster/failover.h"
#include "client/cluster/holder.h"
#include "client/cluster/server_client.h"
#include "client/cluster/server_monitor.h"
#include "common/base/lane_pool.h"
#include "common/base/status.h"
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
  // `join_info` lists the servers in the job's order. Without an epoch it is an operator's. With a
  // view, the group follows the job's later ones.
  ServerGroup(const JobOptions& options, const v1::JoinInfo& join_info);

  int size() const { return static_cast<int>(clients_.size()); }
  ServerClient& client(int server) { return *clients_[server]; }
  const ServerClients& clients() const { return clients_; }
  // These two pass over those that have been given up on.
  std::vector<int> Live() const;
  std::vector<std::string> Addresses() const;
  const JobOptions& options() const { return options_; }
  Clock::duration timeout() const { return Seconds(options_.timeout); }

  // Apart, so that a pull that waits for an update holds up neither pushes nor the next commit.
  LanePool& pushes() { return pushes_; }
  LanePool& pulls() { return pulls_; }

  // Runs the work on another thread and waits, so that an interrupt can cancel it.
  absl::Status Run(const std::function<absl::Status(const Cancelled&)>& work);

  template <typename Request>
  using Adjust = std::function<void(int, std::type_identity_t<Request>&)>;

  // Sends each of the servers `request`, with its stamp and after adjust(server, request). The
  // replies are by index. That of a server that has been given up on is empty.
  template <typename Reply, typename Request>
  absl::StatusOr<std::vector<Reply>> SendTo(const std::vector<int>& servers, const Request& request,
                                            Clock::duration timeout,
                                            const Adjust<Request>& adjust = nullptr) {
    std::vector<Reply> replies(size());
    FARSTEP_RETURN_IF_ERROR(OnEach(servers, [&](int server, const Batch& batch) {
      return Send(server, request, replies[server], timeout, adjust, batch);
    }));
    return replies;
  }
  template <typename Reply, typename Request>
  absl::StatusOr<std::vector<Reply>> Broadcast(const Request& request, Clock::duration timeout,
                                               const Adjust<Request>& adjust = nullptr) {
    return SendTo<Reply>(Live(), request, timeout, adjust);
  }

  // As Broadcast, but every server is heard out. Only an interrupt fails the whole.
  template <typename Reply, typename Request>
  absl::StatusOr<std::vector<absl::StatusOr<Reply>>> AskEach(const Request& request,
                                                             Clock::duration timeout,
                                                             bool interruptible = true) {
    std::vector<absl::StatusOr<Reply>> answers(size(), Reply());
    const auto ask = [&](int server, const Batch& batch) {
      const absl::Status status = Send(server, request, *answers[server], timeout, nullptr, batch);
      if (!status.ok()) answers[server] = status;
      return absl::OkStatus();
    };
    FARSTEP_RETURN_IF_ERROR(OnEach(Live(), ask, interruptible));
    return answers;
  }

  // For news that a server can do without: it reaches those that answer at once. Unlike a broadcast
  // it is not cut short by one dead server, or by an interrupt.
  template <typename Reply, typename Request>
  absl::Status Tell(const Request& request) {
    FARSTEP_ASSIGN_OR_RETURN(const auto answers,
                             AskEach<Reply>(request, std::min<Clock::duration>(timeout(), kBriefly),
                                            /*interruptible=*/false));
    absl::Status status;
    for (const auto& answer : answers) status.Update(answer.status());
    return status;
  }

  // How many frames the links can have under way in one direction. It calls each server, and takes
  // one that does not answer at once for a near one.
  int MeasureFramesUnderWay();

  // Also refuses a server that is listed twice.
  absl::StatusOr<Descriptions> Describe();
  // All but the stamp and the server's index.
  v1::CreateRequest CreateRequest() const;
  // Makes the join info's job, as a successor if there is a `move`.
  absl::Status Create(const v1::Move* move = nullptr);
  // Removes it from the servers that answer at once.
  void Abandon();

  v1::Stamp Stamp(int server) const;
  // Makes the join info, with a new epoch of this number.
  void Address(const Descriptions& descriptions, uint64_t job, uint64_t epoch);
  const v1::JoinInfo& join_info() const { return join_info_; }

  // Null without replicas. The second is rank 0's.
  ServerMonitor* monitor() const { return monitor_.get(); }
  ViewDecider* decider() const { return decider_.get(); }
  // Makes this rank the one that decides on views, and waits until the servers have the first.
  absl::Status Lead(const v1::View& view, Pairs pairs, std::optional<checkpoint::ViewLog> log);
  // Rank 0's. Waits until the servers have the next view.
  absl::Status ChangeView(absl::FunctionRef<void(v1::View&)> change);
  // Adds the servers that have joined the job, as far as the monitor knows. No transfer is under
  // way.
  absl::Status AddNewMembers(bool hold = true);

  // Keeps the job alive on every server, until Leave. May be repeated.
  absl::Status Hold();
  // Tells the servers that can be reached at once.
  void Leave(const std::string& reason, bool finished = false);

  uint64_t attempt = 0;
  uint64_t version = 0;
  uint64_t revision = 0;      // Of the leader's last registration.
  uint64_t snapshot = 0;      // The leader's last.
  uint64_t publications = 0;  // That the leader has made.

 private:
  // Runs the task for the servers at once, and waits.
  absl::Status OnEach(const std::vector<int>& servers, const Task& task, bool interruptible = true);
  absl::Status StartMonitor();

  template <typename Request>
  absl::Status Send(int server, Request request, google::protobuf::Message& reply,
                    Clock::duration timeout, const Adjust<Request>& adjust, const Batch& batch) {
    if constexpr (requires { request.stamp(); }) *request.mutable_stamp() = Stamp(server);
    if (adjust) adjust(server, request);
    absl::Status status = client(server).Invoke(
        {.request = request, .reply = reply, .deadline = Clock::now() + timeout, .cancelled = [&] {
           return batch.failed();
         }});
    if (!status.ok()) reply.Clear();
    return UnlessGivenUp(std::move(status));
  }

  const JobOptions& options_;
  ServerClients clients_;
  v1::JoinInfo join_info_;
  bool left_ = false;
  int held_ = 0;  // The first so many servers are.
  std::unique_ptr<ViewDecider> decider_;
  std::unique_ptr<ServerMonitor> monitor_;
  Holder holder_;
  TaskQueue control_{CallThreads()};
  LanePool pushes_;
  LanePool pulls_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_SERVER_GROUP_H_
