#include "client/coordination/joining.h"

#include <algorithm>
#include <utility>

#include "checkpoint/series.h"
#include "client/cluster/check_coding.h"
#include "client/cluster/check_rules.h"
#include "common/base/log.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"

namespace farstep::client {
namespace {

// Refuses a server whose copies could differ from those of `other`, or that cannot have any.
absl::Status CheckCanReplicate(const std::string& address, const v1::DescribeReply& server,
                               const std::string& other_address, const v1::DescribeReply& other) {
  if (!server.replicates()) {
    return Invalid("server {} runs Farstep {}, which lacks replicas; upgrade that server", address,
                   Printable(server.version()));
  }
  if (server.instruction_set() == other.instruction_set()) return absl::OkStatus();
  return Invalid(
      "server {} computes with {}, and server {} with {}, so their copies would differ in the last "
      "bit; start all of them with the same --isa",
      address, Printable(server.instruction_set()), other_address,
      Printable(other.instruction_set()));
}

v1::Member MemberOf(const std::string& address, const v1::DescribeReply& server) {
  v1::Member member;
  member.set_address(address);
  member.set_incarnation(server.incarnation());
  member.set_host(server.host());
  return member;
}

// Has each of these servers call the next.
absl::Status CheckTheyReachEachOther(ServerGroup& servers, const std::vector<int>& ring) {
  const auto ask_next = [&](int server, v1::FetchRequest& request) {
    const int next = ring[(std::ranges::find(ring, server) - ring.begin() + 1) % ring.size()];
    request.set_address(servers.client(next).address());
    *request.mutable_source() = servers.Stamp(next);
  };
  absl::Status status =
      servers.SendTo<v1::FetchReply>(ring, v1::FetchRequest(), servers.timeout(), ask_next)
          .status();
  if (ReasonOf(status) != v1::REASON_NO_PEER) return status;
  return At("with replicas=2 the servers must reach each other at the addresses that you list",
            status);
}

absl::Status CreateOnNewcomer(ServerGroup& servers, const Catalog& catalog,
                              const v1::Progress& progress, int server) {
  v1::CreateRequest request = servers.CreateRequest();
  v1::Join& join = *request.mutable_join();
  *join.mutable_view() = servers.join_info().view();
  join.set_version(servers.version);
  *join.mutable_record()->mutable_progress() = progress;
  join.mutable_record()->set_states_elsewhere(true);
  *join.mutable_tensors() = catalog.specs().tensors();
  request.set_server(server);
  return servers.SendTo<v1::CreateReply>({server}, request, servers.timeout()).status();
}

}  // namespace

absl::Status CheckReplicaServers(ServerGroup& servers, const Descriptions& descriptions) {
  if (servers.size() < 2) {
    return Invalid(
        "replicas=2 needs at least two servers, and {} is the only one; a job that is there "
        "already needs `farstep job move` first",
        servers.client(0).address());
  }
  for (int server = 0; server < servers.size(); ++server) {
    FARSTEP_RETURN_IF_ERROR(CheckCanReplicate(servers.client(server).address(),
                                              descriptions[server], servers.client(0).address(),
                                              descriptions[0]));
  }
  return absl::OkStatus();
}

absl::Status BeginReplicas(ServerGroup& servers, const v1::JobState& job_state) {
  const JobOptions& options = servers.options();
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, servers.Describe());
  FARSTEP_RETURN_IF_ERROR(CheckTheyReachEachOther(servers, servers.Live()));
  v1::View view;
  view.set_size(servers.size());
  for (int server = 0; server < servers.size(); ++server) {
    *view.add_members() = MemberOf(servers.client(server).address(), descriptions[server]);
  }
  if (std::ranges::count(view.members(), view.members(0).host(), &v1::Member::host) ==
      servers.size()) {
    Log(Severity::kNotice,
        "all of the job's servers are on one host, so replicas cover a server's failure, but not "
        "the host's");
  }
  Pairs pairs;
  for (const v1::Tensor& tensor : job_state.tensors()) AddPairs(tensor, pairs);
  std::optional<checkpoint::ViewLog> log;
  if (!options.name.empty() && !options.checkpoints.folder.empty()) {
    log.emplace(checkpoint::SeriesOf(options.checkpoints.folder, options.name),
                servers.join_info().job());
    FARSTEP_RETURN_IF_ERROR(log->ReadNewest().status());
  }
  return LeadWith(servers, std::move(view), std::move(pairs), std::move(log), /*needed=*/false);
}

absl::Status LeadWith(ServerGroup& servers, v1::View view, Pairs pairs,
                      std::optional<checkpoint::ViewLog> log, bool needed) {
  *view.mutable_epoch() = servers.join_info().epoch();
  view.set_number(view.number() + 1);
  view.set_folder(log ? log->series() : "");
  if (const absl::Status status = log ? log->Append(view) : absl::OkStatus(); !status.ok()) {
    if (absl::IsAlreadyExists(status)) {
      return absl::NotFoundError("another trainer has changed the job's servers meanwhile");
    }
    if (needed) return At("the servers that the job goes on with must be recorded first", status);
    // A full disk must not keep a job from being resumed.
    LogWarning("a resume from a lone copy will need `farstep job confirm`: {}", MessageOf(status));
    log.reset();
    view.clear_folder();
  }
  return servers.Lead(view, std::move(pairs), std::move(log));
}

absl::Status AddMember(ServerGroup& servers, const Catalog& catalog, const v1::Progress& progress,
                       const std::string& address, const v1::DescribeReply& description) {
  if (servers.size() == kMaxServers) {
    return Invalid("a job can have had {} servers in all; restore it from a checkpoint",
                   kMaxServers);
  }
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions members, servers.Describe());
  const int first = servers.Live().at(0);
  FARSTEP_RETURN_IF_ERROR(
      CheckCanReplicate(address, description, servers.client(first).address(), members[first]));
  ServerGroup alone(servers.options(), std::vector{address});
  FARSTEP_RETURN_IF_ERROR(CheckRules(catalog.specs(), alone, {description}));
  FARSTEP_RETURN_IF_ERROR(CheckServersDecode(alone, {description}));

  // The others hear first. A takeover then finds it listed and perhaps empty, and never finds it
  // with a view that they lack.
  const int server = servers.size();
  FARSTEP_RETURN_IF_ERROR(servers.ChangeView(
      [&](v1::View& view) { *view.add_members() = MemberOf(address, description); }));
  FARSTEP_RETURN_IF_ERROR(servers.AddNewMembers(/*hold=*/false));
  absl::Status status = CreateOnNewcomer(servers, catalog, progress, server);
  if (status.ok()) status = CheckTheyReachEachOther(servers, {first, server});
  if (status.ok()) return servers.client(server).given_up() ? GivenUp() : servers.Hold();
  // No later call may find it without the job, even after an interrupt.
  status.Update(servers.ChangeView(
      [&](v1::View& view) { view.mutable_members(server)->set_given_up(true); }));
  return status;
}

}  // namespace farstep::client
