#include "client/reading/job_follower.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "client/cluster/discovery.h"
#include "client/reading/find_job.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::client {
namespace {

constexpr std::chrono::milliseconds kLongestPause{250};

// Whether the job may be elsewhere by now.
bool MayHaveLeft(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsUnavailable(status) ||
         (absl::IsDeadlineExceeded(status) && ReasonOf(status) != v1::REASON_WAIT_TIMEOUT);
}

uint64_t NewestIn(const v1::FollowReply& reply) {
  return reply.publications().empty() ? 0 : reply.publications().rbegin()->id();
}

absl::Status Pause(const JobOptions& options, Clock::duration duration) {
  std::this_thread::sleep_for(duration);
  const bool interrupted = options.interrupted && options.interrupted();
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace

JobFollower::JobFollower(JobOptions options, bool networked)
    : options_(std::move(options)), networked_(networked) {
  name_.set_id(RandomId());
  name_.set_label(LabelOf(options_));
}

JobFollower::~JobFollower() {
  Release(0);
  Forget();
  gpus_.Release();
}

absl::Status JobFollower::Find() {
  std::vector<std::string> addresses;
  for (const std::string& entry : options_.servers) {
    if (!networked_) {
      addresses.push_back(entry);
      continue;
    }
    for (Discovered& found : Discover(entry, options_.connect, kBriefly, options_.interrupted)) {
      addresses.push_back(std::move(found.address));
    }
  }
  addresses.insert(addresses.end(), last_home_.begin(), last_home_.end());
  FARSTEP_ASSIGN_OR_RETURN(const v1::JoinInfo home, FindJob(options_, std::move(addresses)));
  last_home_.assign(home.servers().begin(), home.servers().end());
  servers_ = std::make_unique<ServerGroup>(options_, home);
  transfers_ = std::make_unique<TransferEngine>(*servers_, catalog_, gpus_, no_progress_, traffic_);
  ++generation_;
  return absl::OkStatus();
}

void JobFollower::Forget() {
  if (transfers_) traffic_ = transfers_->traffic();
  transfers_.reset();
  servers_.reset();
}

absl::Status JobFollower::WithJob(Clock::time_point deadline,
                                  const std::function<absl::Status()>& work) {
  for (Clock::duration pause = std::chrono::milliseconds(1);;
       pause = std::min<Clock::duration>(2 * pause, kLongestPause)) {
    const bool known = servers_ != nullptr;
    absl::Status status = known ? absl::OkStatus() : Find();
    if (status.ok()) status = work();
    if (!MayHaveLeft(status)) return status;
    Forget();
    // A place that was out of date says nothing of where the job is now.
    if (known) {
      deadline = std::max(
          deadline, Clock::now() + std::min<Clock::duration>(Seconds(options_.timeout), kBriefly));
    } else if (Clock::now() + pause >= deadline) {
      return status;
    }
    FARSTEP_RETURN_IF_ERROR(Pause(options_, pause));
  }
}

absl::StatusOr<std::vector<v1::FollowReply>> JobFollower::FollowAll(
    const v1::FollowRequest& request) {
  const auto timeout = std::min<Clock::duration>(servers_->timeout(), kConnectTimeout);
  for (;;) {
    FARSTEP_ASSIGN_OR_RETURN(auto replies, servers_->Broadcast<v1::FollowReply>(request, timeout));
    const auto ahead = std::ranges::max_element(replies, {}, &v1::FollowReply::view);
    if (servers_->monitor() == nullptr) {
      if (ahead->view() == 0) return replies;
      return absl::NotFoundError("the job has gained replicas");
    }
    if (ahead->view() <= servers_->join_info().view().number()) {
      // Those without a view have been given up on.
      std::erase_if(replies, [](const v1::FollowReply& reply) { return reply.view() == 0; });
      if (replies.empty()) return GivenUp();
      if (!std::ranges::all_of(replies, &v1::FollowReply::joined_since)) {
        std::erase_if(replies, [](const v1::FollowReply& reply) { return reply.joined_since(); });
      }
      return replies;
    }
    const auto server = static_cast<int>(ahead - replies.begin());
    FARSTEP_ASSIGN_OR_RETURN(const auto pinged,
                             servers_->SendTo<v1::PingReply>({server}, v1::PingRequest(), timeout));
    servers_->monitor()->Learn(pinged[server].view());
    FARSTEP_RETURN_IF_ERROR(servers_->AddNewMembers());
  }
}

absl::StatusOr<std::optional<v1::Publication>> JobFollower::Newest() {
  v1::FollowRequest request;
  *request.mutable_reader() = name_;
  // Servers differ while a commit is on its way, and for longer only if its trainer has died.
  const Clock::time_point latest = Clock::now() + kBriefly;
  for (Clock::duration pause = std::chrono::microseconds(200);; pause *= 2) {
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<v1::FollowReply> replies, FollowAll(request));
    first_servers_newest_ = NewestIn(replies[0]);
    const bool agreed = std::cmp_equal(std::ranges::count(replies, first_servers_newest_, NewestIn),
                                       replies.size());
    if (!agreed && Clock::now() + pause < latest) {
      FARSTEP_RETURN_IF_ERROR(Pause(options_, std::min<Clock::duration>(pause, kPollInterval)));
      continue;
    }
    const auto& listed = replies[0].publications();
    const auto common =
        std::find_if(listed.rbegin(), listed.rend(), [&](const v1::Publication& own) {
          return std::ranges::all_of(replies, [&](const v1::FollowReply& reply) {
            return std::ranges::count(reply.publications(), own.id(), &v1::Publication::id) > 0;
          });
        });
    // A server that is ahead may have replaced the last version, and kept a leased one before it.
    if (common == listed.rend() || (!agreed && common->step() < newest_step_)) return std::nullopt;
    newest_step_ = common->step();
    return *common;
  }
}

absl::Status JobFollower::AwaitChange(Clock::duration wait) {
  v1::FollowRequest request;
  *request.mutable_reader() = name_;
  request.set_seen(first_servers_newest_);
  request.set_wait(std::chrono::duration<double>(wait).count());
  const auto follow = [&](int server, const Cancelled& cancelled) {
    *request.mutable_stamp() = servers_->Stamp(server);
    v1::FollowReply reply;
    return servers_->client(server).Invoke({.request = request,
                                            .reply = reply,
                                            .deadline = Clock::now() + wait + kBriefly,
                                            .cancelled = cancelled});
  };
  return servers_->Run([&](const Cancelled& cancelled) {
    return CallFirstAvailable(servers_->clients(), {}, cancelled, follow);
  });
}

absl::Status JobFollower::Adopt(const v1::TensorList& tensors) {
  // What is known of the buffers' contents holds on any servers.
  for (int id = 0; id < std::min(catalog_.size(), tensors.tensors_size()); ++id) {
    const v1::Tensor& tensor = tensors.tensors(id);
    v1::Tensor& known = catalog_[id].spec;
    if (known.name() != tensor.name() || known.dtype() != tensor.dtype() ||
        !std::ranges::equal(known.shape(), tensor.shape())) {
      catalog_ = Catalog();
      ++generation_;
      break;
    }
    known = tensor;
  }
  while (catalog_.size() < tensors.tensors_size()) {
    FARSTEP_RETURN_IF_ERROR(catalog_.Add(tensors.tensors(catalog_.size())));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::TensorList> JobFollower::Lease(uint64_t publication) {
  v1::LeaseRequest request;
  *request.mutable_reader() = name_;
  request.set_publication(publication);
  const std::vector<int> live = servers_->Live();
  if (live.empty()) return GivenUp();
  auto replies = servers_->Broadcast<v1::LeaseReply>(
      request, servers_->timeout(),
      [&](int server, v1::LeaseRequest& own) { own.set_list_tensors(server == live[0]); });
  if (!replies.ok()) {
    if (!MayHaveLeft(replies.status())) Release(publication);
    return replies.status();
  }
  if (servers_->client(live[0]).given_up()) return Lease(publication);
  v1::TensorList tensors;
  tensors.mutable_tensors()->Swap((*replies)[live[0]].mutable_tensors());
  FARSTEP_RETURN_IF_ERROR(Adopt(tensors));
  return tensors;
}

absl::Status JobFollower::Pull(uint64_t publication, v1::Field field,
                               std::span<const Buffer> buffers, bool deltas) {
  v1::PullRequest request;
  request.set_field(field);
  request.set_publication(publication);
  *request.mutable_reader() = name_;
  return transfers_->PullPublished(request, buffers, deltas).Wait();
}

void JobFollower::Release(uint64_t publication) {
  if (!servers_) return;
  v1::LeaseRequest request;
  *request.mutable_reader() = name_;
  request.set_publication(publication);
  request.set_release(true);
  servers_->Tell<v1::LeaseReply>(request).IgnoreError();
}

}  // namespace farstep::client
