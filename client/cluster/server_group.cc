#include "client/cluster/server_group.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "client/base/proto_convert.h"
#include "client/cluster/discovery.h"
#include "common/base/random.h"
#include "common/base/resources.h"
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
        std::make_unique<ServerClient>(address, options.connect(address), options.server_host));
  }
}

ServerGroup::~ServerGroup() {
  left_ = true;
  for (std::thread& holder : holders_) holder.join();
}

absl::Status ServerGroup::OnFirst(int servers, const Task& task, bool interruptible) {
  const auto batch =
      std::make_shared<Batch>(servers, interruptible ? options_.interrupted : nullptr);
  for (int server = 0; server < servers; ++server) {
    const absl::Status queued = client(server).control().Add(
        [batch, server, &task] { batch->Run([&] { return task(server, *batch); }); });
    if (!queued.ok()) batch->Fail(queued);
  }
  return batch->Wait();
}

absl::Status ServerGroup::OnEach(const std::function<absl::Status(int server)>& task) {
  std::vector<absl::Status> results(size());
  const auto record = [&](int server, const Batch&) {
    results[server] = task(server);
    return absl::OkStatus();
  };
  absl::Status status = OnFirst(size(), record, /*interruptible=*/false);
  for (const absl::Status& result : results) status.Update(result);
  return status;
}

int ServerGroup::MeasureFramesUnderWay() {
  const auto deadline = Clock::now() + std::min<Clock::duration>(timeout(), kBriefly);
  std::vector<int> in_transit(size());
  OnEach([&](int server) {
    in_transit[server] = client(server).MeasureFramesInTransit(deadline);
    return absl::OkStatus();
  }).IgnoreError();
  // The links share this host's card, so their round trips do not add up.
  int frames = std::ranges::max(in_transit);
  for (const auto& client : clients_) frames += std::min(client->endpoint().Lanes(), kMostCopies);
  return frames;
}

absl::StatusOr<Descriptions> ServerGroup::Describe() {
  FARSTEP_ASSIGN_OR_RETURN(
      Descriptions descriptions,
      Broadcast<v1::DescribeReply>(v1::DescribeRequest(),
                                   std::min<Clock::duration>(timeout(), kConnectTimeout)));
  std::map<uint64_t, int> seen;
  for (int server = 0; server < size(); ++server) {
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
}

absl::Status ServerGroup::Create(const v1::Move* move) {
  v1::CreateRequest request;
  request.set_name(options_.name.empty() ? LabelOf(options_) : options_.name);
  request.set_keep(!options_.name.empty());
  request.set_ranks(options_.ranks);
  *request.mutable_servers() = join_info_.servers();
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
  for (auto server = static_cast<int>(holders_.size()); server < size(); ++server) {
    v1::HoldRequest request;
    *request.mutable_stamp() = Stamp(server);
    request.set_rank(options_.rank);
    const auto hold = [this, server, request] {
      v1::HoldReply reply;
      // Whatever ends the hold for good, the job's next call reports.
      client(server)
          .Invoke(
              {.request = request, .reply = reply, .cancelled = [this] { return left_.load(); }})
          .IgnoreError();
    };
    FARSTEP_RETURN_IF_ERROR(StartThreads([&] { holders_.emplace_back(hold); }));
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
}

}  // namespace farstep::client
