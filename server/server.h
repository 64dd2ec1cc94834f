#ifndef FARSTEP_SERVER_SERVER_H_
#define FARSTEP_SERVER_SERVER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/host/memory_budget.h"
#include "server/host/workers.h"
#include "server/job/data_dir.h"
#include "server/job/job_stats.h"
#include "server/spill/tier.h"

namespace farstep::server {

class Job;

struct ServerOptions {
  int64_t memory = DefaultBudget();
  int threads = UsableCpus();
  Clock::duration abandon_after = std::chrono::seconds(30);
  // Where it may read and write checkpoints. Null: nowhere.
  std::shared_ptr<const checkpoint::Folder> data_dir;
  // Where state goes that does not fit in memory. Null: it is refused.
  std::shared_ptr<Disk> spill;
  // The bytes that the machine has available now.
  std::function<int64_t()> available = [] { return AvailableMemory(); };
  // As in DescribeReply.
  std::string host = HostId();
  // The way to other servers, for replicas and moves, or why there is none.
  absl::StatusOr<Connector> connect = absl::FailedPreconditionError("it is an embedded server");
};

// The jobs of one process. It answers calls directly, as an embedded server does, or behind a
// transport. Thread-safe.
class Server final : public Endpoint {
 public:
  explicit Server(const ServerOptions& options);
  // No call may be running.
  ~Server() override;

  // Why it goes without its disk: the memory is too small for the buffers.
  absl::Status spill_status() const { return tier_.status(); }

  absl::Status Invoke(const Call& call) override;
  void Begin(const Call& call, Done done) override;
  void OfferWeights(const v1::Stamp& stamp, const std::shared_ptr<WeightTargets>& targets) override;
  int Lanes() const override;

  // By job id.
  std::map<uint64_t, JobStats> Activities();

  // Ends the calls that wait and refuses new ones, as UNAVAILABLE.
  void Stop();

 private:
  using Handler = std::function<absl::Status(Server&, const Call&)>;
  static const std::map<const google::protobuf::Descriptor*, Handler>& Handlers();

  absl::Status Describe(const v1::DescribeRequest& request, v1::DescribeReply& reply, const Call&);
  absl::Status Create(const v1::CreateRequest& request, v1::CreateReply& reply, const Call&);
  absl::Status Leave(const v1::LeaveRequest& request, v1::LeaveReply& reply, const Call& call);
  absl::Status Remove(const v1::RemoveRequest& request, v1::RemoveReply& reply, const Call&);
  absl::Status Probe(const v1::ProbeRequest& request, v1::ProbeReply& reply, const Call&);
  absl::Status Switch(const v1::SwitchRequest& request, v1::SwitchReply& reply, const Call& call);
  absl::Status Ping(const v1::PingRequest& request, v1::PingReply& reply, const Call& call);
  absl::Status Drain(const v1::DrainRequest& request, v1::DrainReply& reply, const Call&);

  // Whether the request is new. Sets the job that it succeeds, or the outdated one that it
  // replaces.
  absl::StatusOr<bool> CheckRoomFor(const v1::CreateRequest& request, std::shared_ptr<Job>& earlier)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckServing(const v1::Stamp& stamp) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Job>> Find(const v1::Stamp& stamp) ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<std::shared_ptr<Job>> Jobs() ABSL_LOCKS_EXCLUDED(mutex_);
  void Free(uint64_t id, const std::string& why) ABSL_LOCKS_EXCLUDED(mutex_);
  // These two forget a job whose state is gone, but for the reason.
  void ForgetJob(uint64_t id, const absl::Status& reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropLostJob(uint64_t id, const absl::Status& reason) ABSL_LOCKS_EXCLUDED(mutex_);
  Tier* tier() const { return tier_.ok() ? tier_->get() : nullptr; }
  // Frees abandoned jobs, ends abandoned snapshots and tidies the tier, until the server stops.
  void Reap();
  // Ends the ranks' waits that are cancelled or overdue, until the server stops.
  void Sweep();
  // False once it has.
  bool SleepUntil(Clock::time_point time) ABSL_LOCKS_EXCLUDED(mutex_);

  const ServerOptions options_;
  const uint64_t incarnation_;
  std::unique_ptr<Workers> workers_;
  MemoryBudget memory_;
  const absl::StatusOr<std::unique_ptr<Tier>> tier_;
  const DataDir data_dir_;

  Mutex mutex_;
  CondVar stopped_changed_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::Move> departures_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::deque<v1::Move> gone_on_ ABSL_GUARDED_BY(mutex_);     // Oldest first.
  // The latest successors and members to have been created, by job and index.
  std::deque<std::pair<uint64_t, uint32_t>> latecomers_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<uint64_t, absl::Status>> losses_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::atomic<v1::Draining> draining_ = v1::DRAINING_NO;
  std::thread reaper_;
  std::thread sweeper_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SERVER_H_
