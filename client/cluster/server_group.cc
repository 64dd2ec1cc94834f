#include "client/cluster/server_group.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "client/base/proto_convert.h"
#include "client/cluster/discovery.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/protocol/coding.h"

namespace farstep::client {
namespace {

// More frames than this add nothing between a GPU and a server on its host.
constexpr int kMostCopies = 8;

}  // namespace

std::string LabelOf(const JobOptions& options) {
  if (!options.label.empty()) return options.label;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}:{}", host.data(), getpid());
}

ServerGroup::ServerGroup(const JobOptions& options, const std::vector<std::string>& addresses)
    : options_(options) {
  for (const std::string& address : addresses) {
    clients_.push_back(
        std::make_shared<ServerClient>(address, options.connect(address), options.server_host));
  }
}

ServerGroup::ServerGroup(const JobOptions& options, const v1::JoinInfo& join_info)
    : ServerGroup(options, std::vector(join_info.servers().begin(), join_info.servers().end())) {
  join_info_ = join_info;
  if (!join_info.has_view()) return;
  if (const absl::Status status = StartMonitor(); !status.ok()) {
    LogWarning("the failure of a server will go unnoticed: {}", MessageOf(status));
  }
}

std::vector<int> ServerGroup::Live() const {
  std::vector<int> servers;
  for (int server = 0; server < size(); ++server) {
    if (!clients_[server]->given_up()) servers.push_back(server);
  }
  return servers;
}

std::vector<std::string> ServerGroup::Addresses() const {
  std::vector<std::string> addresses;
  for (const int server : Live()) addresses.push_back(clients_[server]->address());
  return addresses;
}

absl::Status ServerGroup::StartMonitor() {
  monitor_ = std::make_unique<ServerMonitor>(options_, Stamp(0), join_info_.view(), decider_.get());
  for (const auto& client : clients_) monitor_->Watch(client);
  return monitor_->Start();
}

absl::Status ServerGroup::Lead(const v1::View& view, Pairs pairs,
                               std::optional<checkpoint::ViewLog> log) {
  *join_info_.mutable_view() = view;
  decider_ = std::make_unique<ViewDecider>(view, std::move(pairs), std::move(log));
  FARSTEP_RETURN_IF_ERROR(StartMonitor());
  return monitor_->AwaitAgreement();
}

absl::Status ServerGroup::ChangeView(absl::FunctionRef<void(v1::View&)> change) {
  FARSTEP_ASSIGN_OR_RETURN(const v1::View view, decider_->Decide(change));
  monitor_->Learn(view);
  return monitor_->AwaitAgreement();
}

absl::Status ServerGroup::AddNewMembers(bool hold) {
  if (!monitor_ || monitor_->view_number() == join_info_.view().number()) return absl::OkStatus();
  *join_info_.mutable_view() = monitor_->view();
  while (size() < join_info_.view().members_size()) {
    const v1::Member& member = join_info_.view().members(size());
    join_info_.add_servers(member.address());
    join_info_.add_incarnations(member.incarnation());
    monitor_->Watch(clients_.emplace_back(
        std::make_shared<ServerClient>(member.address(), options_.connect(member.address()))));
  }
  return hold && held_ > 0 ? Hold() : absl::OkStatus();
}

absl::Status ServerGroup::OnEach(const std::vector<int>& servers, const Task& task,
                                 bool interruptible) {
  const auto batch =
      std::make_shared<Batch>(servers.size(), interruptible ? options_.interrupted : nullptr);
  for (const int server : servers) {
    const absl::Status queued =
        control_.Add([batch, server, &task] { batch->Run([&] { return task(server, *batch); }); });
    if (!queued.ok()) batch->Fail(queued);
  }
  return batch->Wait();
}

absl::Status ServerGroup::Run(const std::function<absl::Status(const Cancelled&)>& work) {
  return OnEach({0}, [&](int, const Batch& batch) { return work([&] { return batch.failed(); }); });
}

int ServerGroup::MeasureFramesUnderWay() {
  const auto deadline = Clock::now() + std::min<Clock::duration>(timeout(), kBriefly);
  std::vector<int> in_transit(size());
  const auto measure = [&](int server, const Batch&) {
    in_transit[server] = client(server).MeasureFramesInTransit(deadline);
    return absl::OkStatus();
  };
  OnEach(Live(), measure, /*interruptible=*/false).IgnoreError();
  // The links share this host's card, so their round trips do not add up.
  int frames = std::ranges::max(in_transit);
  for (const int server : Live())
    frames += std::min(client(server).endpoint().Lanes(), kMostCopies);
  return std::min(frames, CallThreads());
}

absl::StatusOr<Descriptions> ServerGroup::Describe() {
  FARSTEP_ASSIGN_OR_RETURN(
      Descriptions descriptions,
      Broadcast<v1::DescribeReply>(v1::DescribeRequest(),
                                   std::min<Clock::duration>(timeout(), kConnectTimeout)));
  std::map<uint64_t, int> seen;
  for (const int server : Live()) {
    const auto [first, added] = seen.emplace(descriptions[server].incarnation(), server);
    if (!added) {
      return Invalid("{} and {} are the same server; list it once", client(first->second).address(),
                     client(server).address());
    }
  }
  return descriptions;
}

void ServerGroup::Address(const Descriptions& descriptions, uint64_t job, uint64_t epoch) {
  join_info_.Clear();
  join_info_.set_job(job);
  join_info_.set_coding(CodingOf(options_.gradients));
  join_info_.mutable_epoch()->set_number(epoch);
  join_info_.mutable_epoch()->set_id(RandomId());
  for (int server = 0; server < size(); ++server) {
    join_info_.add_servers(client(server).address());
    join_info_.add_incarnations(descriptions[server].incarnation());
  }
  join_info_.set_roles(
      std::ranges::all_of(Live(), [&](int server) { return descriptions[server].replicates(); }));
}

v1::CreateRequest ServerGroup::CreateRequest() const {
  v1::CreateRequest request;
  request.set_name(options_.name.empty() ? LabelOf(options_) : options_.name);
  request.set_keep(!options_.name.empty());
  request.set_ranks(options_.ranks);
  *request.mutable_servers() = join_info_.servers();
  return request;
}

absl::Status ServerGroup::Create(const v1::Move* move) {
  v1::CreateRequest request = CreateRequest();
  if (move != nullptr) *request.mutable_move() = *move;
  return Broadcast<v1::CreateReply>(
             request, timeout(), [](int server, v1::CreateRequest& own) { own.set_server(server); })
      .status();
}

void ServerGroup::Abandon() { Tell<v1::RemoveReply>(v1::RemoveRequest()).IgnoreError(); }

v1::Stamp ServerGroup::Stamp(int server) const {
  v1::Stamp stamp;
  stamp.set_job(join_info_.job());
  stamp.set_incarnation(join_info_.incarnations(server));
  if (join_info_.has_epoch()) *stamp.mutable_epoch() = join_info_.epoch();
  stamp.set_attempt(attempt);
  return stamp;
}

absl::Status ServerGroup::Hold() {
  for (; held_ < size(); ++held_) {
    v1::HoldRequest request;
    *request.mutable_stamp() = Stamp(held_);
    request.set_rank(options_.rank);
    FARSTEP_RETURN_IF_ERROR(holder_.Add(clients_[held_], request));
  }
  return absl::OkStatus();
}

void ServerGroup::Leave(const std::string& reason, bool finished) {
  if (left_ || join_info_.job() == 0) return;
  v1::LeaveRequest request;
  request.set_rank(options_.rank);
  request.set_reason(Shortened(reason));
  request.set_finished(finished);
  Tell<v1::LeaveReply>(request).IgnoreError();
  left_ = true;
  holder_.Cancel();
  if (monitor_) monitor_->Stop();
}

}  // namespace farstep::client
