#include "client/coordination/publishing.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/status.h"

namespace farstep::client {

absl::Status CheckServersPublish(ServerGroup& servers, const Descriptions& descriptions) {
  for (int server = 0; server < servers.size(); ++server) {
    if (descriptions[server].publishes()) continue;
    return Invalid("server {} runs Farstep {}, which cannot serve readers; upgrade that server",
                   servers.client(server).address(), Printable(descriptions[server].version()));
  }
  return absl::OkStatus();
}

Offer OfferOf(const ServerGroup& servers, const Descriptions& descriptions) {
  Offer offer{.any = true};
  for (bool first = true; const v1::DescribeReply& server : descriptions) {
    const auto job =
        std::ranges::find(server.jobs(), servers.join_info().job(), &v1::JobSummary::id);
    if (job == server.jobs().end() || job->publications().empty()) return {};
    const v1::Publication& newest = *job->publications().rbegin();
    if (std::exchange(first, false)) offer.current = newest.id();
    if (!newest.current() || newest.id() != offer.current) offer.current = 0;
  }
  return offer;
}

absl::Status AdmitVersions(ServerGroup& servers) {
  v1::PublishRequest request;
  // Every server is heard out, so that none admits its share after the others have given theirs up.
  std::vector<absl::Status> answers(servers.size());
  FARSTEP_RETURN_IF_ERROR(servers.OnFirst(servers.size(), [&](int server, const Batch& batch) {
    v1::PublishRequest own;
    *own.mutable_stamp() = servers.Stamp(server);
    v1::PublishReply reply;
    answers[server] = servers.client(server).Invoke({.request = own,
                                                     .reply = reply,
                                                     .deadline = Clock::now() + servers.timeout(),
                                                     .cancelled = [&] { return batch.failed(); }});
    return absl::IsResourceExhausted(answers[server]) ? absl::OkStatus() : answers[server];
  }));
  const auto refusal = std::ranges::find_if_not(answers, &absl::Status::ok);
  if (refusal == answers.end()) return absl::OkStatus();
  request.set_give_back(true);
  FARSTEP_RETURN_IF_ERROR(servers.Broadcast<v1::PublishReply>(request, servers.timeout()).status());
  return *refusal;
}

v1::Publication NextPublication(ServerGroup& servers, uint64_t id) {
  v1::Publication publication;
  publication.set_id(id != 0 ? id : RandomId());
  publication.set_number((servers.join_info().epoch().number() << 40) + ++servers.publications);
  return publication;
}

absl::Status PublishNow(ServerGroup& servers, bool only_first) {
  FARSTEP_ASSIGN_OR_RETURN(
      const Descriptions descriptions,
      servers.Broadcast<v1::DescribeReply>(v1::DescribeRequest(), servers.timeout()));
  FARSTEP_RETURN_IF_ERROR(CheckServersPublish(servers, descriptions));
  FARSTEP_RETURN_IF_ERROR(AdmitVersions(servers));
  const Offer offer = OfferOf(servers, descriptions);
  if (offer.current != 0 || (only_first && offer.any)) return absl::OkStatus();
  v1::PublishRequest request;
  request.set_version(servers.version);
  *request.mutable_publication() = NextPublication(servers);
  return servers.Broadcast<v1::PublishReply>(request, servers.timeout()).status();
}

}  // namespace farstep::client
