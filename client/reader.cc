#include "farstep/reader.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "client/base/proto_convert.h"
#include "client/cluster/discovery.h"
#include "client/coordination/publishing.h"
#include "client/reading/job_follower.h"
#include "client/transport/transport_selector.h"
#include "common/base/log.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"
#include "common/protocol/unsaved.h"

namespace farstep {
namespace client {
namespace {

// A reader that waits is heard this often, which keeps it in the job's status.
constexpr std::chrono::seconds kLongestFollow{5};
// A version may be replaced between the look at it and its lease.
constexpr int kMostLeaseTries = 8;

// The snapshots that a reader has of each version, which share one lease.
using LeaseCounts = std::map<uint64_t, int>;

class SnapshotImpl final : public Snapshot {
 public:
  SnapshotImpl(JobFollower& follower, LeaseCounts& leases, v1::Publication publication,
               const v1::TensorList& tensors)
      : follower_(follower),
        leases_(leases),
        publication_(std::move(publication)),
        generation_(follower.generation()) {
    ++leases_[id()];
    for (int id = 0; id < tensors.tensors_size(); ++id) {
      if (!IsPublished(tensors.tensors(id))) continue;
      tensors_.push_back(FromWire(tensors.tensors(id)));
      job_ids_.push_back(id);
    }
  }
  ~SnapshotImpl() override {
    if (--leases_[id()] > 0) return;
    leases_.erase(id());
    follower_.Release(id());
  }

  int64_t step() const override { return publication_.step(); }
  uint64_t id() const override { return publication_.id(); }
  const std::vector<TensorSpec>& tensors() const override { return tensors_; }

 private:
  absl::Status Pull(std::span<const Buffer> weights, bool average, bool deltas) override {
    if (average && std::ranges::none_of(tensors_, &TensorSpec::average)) {
      return Invalid("job {} keeps no average; train it with average=",
                     Quoted(follower_.options().name));
    }
    std::vector<Buffer> buffers(weights.begin(), weights.end());
    for (Buffer& buffer : buffers) {
      if (buffer.tensor < 0 || buffer.tensor >= std::ssize(job_ids_)) {
        return Invalid("there is no tensor {} in a snapshot of {}", buffer.tensor, job_ids_.size());
      }
      buffer.tensor = job_ids_[buffer.tensor];
    }
    const v1::Field field = average ? v1::FIELD_AVERAGE_WEIGHT : v1::FIELD_WEIGHT;
    const absl::Status status = follower_.WithJob(Clock::now(), [&]() -> absl::Status {
      // A job that moves takes along the version of its present weights.
      if (generation_ != follower_.generation()) {
        FARSTEP_RETURN_IF_ERROR(follower_.Lease(id()).status());
        generation_ = follower_.generation();
      }
      return follower_.Pull(id(), field, buffers, deltas);
    });
    return IsLeaseLost(status) ? At(fmt::format("the lease on step {} is lost", step()), status)
                               : status;
  }

  JobFollower& follower_;
  LeaseCounts& leases_;
  const v1::Publication publication_;
  uint64_t generation_;
  std::vector<TensorSpec> tensors_;
  std::vector<int> job_ids_;
};

class ReaderImpl final : public Reader {
 public:
  ReaderImpl(JobOptions options, bool networked, int frames)
      : follower_(std::move(options), networked), frames_(frames) {}

  absl::StatusOr<int64_t> Wait(int64_t after, double seconds) override {
    if (!(seconds >= 0)) return Invalid("a wait cannot last {} seconds", seconds);
    const Clock::time_point deadline = Clock::now() + Seconds(std::min(seconds, 1e9));
    std::optional<v1::Publication> newest;
    const absl::Status status = follower_.WithJob(deadline, [&]() -> absl::Status {
      for (;;) {
        FARSTEP_ASSIGN_OR_RETURN(newest, follower_.Newest());
        const Clock::duration left = deadline - Clock::now();
        if ((newest && newest->step() > after) || left <= Clock::duration())
          return absl::OkStatus();
        FARSTEP_RETURN_IF_ERROR(
            follower_.AwaitChange(std::min<Clock::duration>(left, kLongestFollow)));
      }
    });
    if (!status.ok() && !absl::IsNotFound(status)) return status;
    if (status.ok() && newest && newest->step() > after) return newest->step();
    const std::string why = !status.ok() ? MessageOf(status)
                            : newest     ? fmt::format("the newest is {}", newest->step())
                                         : NothingPublished();
    return WithReason(Error(absl::StatusCode::kDeadlineExceeded,
                            "timed out after {} s waiting for a published step{}: {}", seconds,
                            after < 0 ? "" : fmt::format(" above {}", after), why),
                      v1::REASON_WAIT_TIMEOUT);
  }

  absl::StatusOr<std::unique_ptr<Snapshot>> Lease() override {
    std::unique_ptr<Snapshot> snapshot;
    FARSTEP_RETURN_IF_ERROR(follower_.WithJob(Clock::now(), [&]() -> absl::Status {
      for (int tries = 1;; ++tries) {
        FARSTEP_ASSIGN_OR_RETURN(const std::optional<v1::Publication> newest, follower_.Newest());
        if (!newest) return absl::OkStatus();
        const absl::StatusOr<v1::TensorList> tensors = follower_.Lease(newest->id());
        if (IsLeaseLost(tensors.status()) && tries < kMostLeaseTries) continue;
        FARSTEP_RETURN_IF_ERROR(tensors.status());
        snapshot = std::make_unique<SnapshotImpl>(follower_, leases_, *newest, *tensors);
        return absl::OkStatus();
      }
    }));
    if (!snapshot)
      return WithReason(absl::NotFoundError(NothingPublished()), v1::REASON_UNPUBLISHED);
    if (snapshot->step() < last_step_) {
      LogWarning("job {} has gone back from step {} to step {}", Quoted(follower_.options().name),
                 last_step_, snapshot->step());
    }
    last_step_ = snapshot->step();
    return snapshot;
  }

  absl::Status ReserveGpu(int index) override {
    return follower_.gpus().Reserve(index, [this] { return frames_; });
  }
  int64_t pulled() const override { return follower_.pulled(); }

 private:
  std::string NothingPublished() const {
    return fmt::format(
        "job {} has published nothing since it began or last loaded; its trainers do that with "
        "publish_every= or publish()",
        Quoted(follower_.options().name));
  }

  JobFollower follower_;
  const int frames_;
  LeaseCounts leases_;
  int64_t last_step_ = 0;
};

// Checks one entry of the list, and returns the frames that its links can have under way.
absl::StatusOr<int> MeetServer(const JobOptions& options, const std::string& entry,
                               bool networked) {
  std::vector<std::string> addresses = {entry};
  if (networked) {
    FARSTEP_ASSIGN_OR_RETURN(addresses, DiscoverAll(addresses, options));
  }
  ServerGroup servers(options, addresses);
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, servers.Describe());
  FARSTEP_RETURN_IF_ERROR(CheckServersPublish(servers, descriptions));
  return servers.MeasureFramesUnderWay();
}

// A job is looked for again and again, on the same servers.
Connector Remembering(Connector connect) {
  using Endpoints = std::map<std::string, std::shared_ptr<Endpoint>>;
  return [connect = std::move(connect), mutex = std::make_shared<Mutex>(),
          endpoints = std::make_shared<Endpoints>()](const std::string& address) {
    const MutexLock lock(*mutex);
    std::shared_ptr<Endpoint>& endpoint = (*endpoints)[address];
    if (!endpoint) endpoint = connect(address);
    return endpoint;
  };
}

}  // namespace
}  // namespace client

bool IsLeaseLost(const absl::Status& status) { return ReasonOf(status) == v1::REASON_LEASE_LOST; }

absl::StatusOr<std::unique_ptr<Reader>> Reader::Open(ReaderOptions options) {
  if (options.job.empty()) return Invalid("a reader needs the name of a job");
  if (std::ssize(options.label) > kMaxNameBytes) {
    return Invalid("a reader's label may have {} bytes", kMaxNameBytes);
  }
  JobOptions job{.servers = std::move(options.servers),
                 .name = std::move(options.job),
                 .label = std::move(options.label),
                 .credentials = std::move(options.credentials),
                 .timeout = options.timeout,
                 .interrupted = std::move(options.interrupted),
                 .connect = std::move(options.connect),
                 .pin_memory = options.pin_memory,
                 .ring_slots = kRingSlotsByLink,
                 .open_gpu = std::move(options.open_gpu),
                 .transport = options.transport};
  FARSTEP_RETURN_IF_ERROR(client::CheckOptions(job));
  const bool networked = !job.connect;
  if (networked) {
    FARSTEP_ASSIGN_OR_RETURN(Connector connect,
                             client::MakeConnector(job.credentials, job.transport));
    job.connect = client::Remembering(std::move(connect));
  }
  // One is enough, since the list may have servers that the job has left.
  absl::Status first_silence;
  for (const std::string& entry : job.servers) {
    const absl::StatusOr<int> frames = client::MeetServer(job, entry, networked);
    if (frames.ok()) {
      return std::make_unique<client::ReaderImpl>(std::move(job), networked, *frames);
    }
    if (!absl::IsUnavailable(frames.status()) && !absl::IsDeadlineExceeded(frames.status())) {
      return frames.status();
    }
    first_silence.Update(frames.status());
  }
  return first_silence;
}

}  // namespace farstep
