#include "client/coordination/publishing.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/status.h"

namespace farstep::client {

absl::Status CheckServersPublish(ServerGroup& servers, const Descriptions& descriptions) {
  for (const int server : servers.Live()) {
    if (descriptions[server].publishes()) continue;
    return Invalid("server {} runs Farstep {}, which cannot serve readers; upgrade that server",
                   servers.client(server).address(), Printable(descriptions[server].version()));
  }
  return absl::OkStatus();
}

Offer OfferOf(const ServerGroup& servers, const Descriptions& descriptions) {
  Offer offer;
  for (bool first = true; const int server : servers.Live()) {
    const auto& jobs = descriptions[server].jobs();
    const auto job = std::ranges::find(jobs, servers.join_info().job(), &v1::JobSummary::id);
    const bool offers = job != jobs.end() && !job->publications().empty();
    // With replicas, a server may have joined since.
    if (!offers && !servers.join_info().has_view()) return {};
    const v1::Publication newest = offers ? *job->publications().rbegin() : v1::Publication();
    offer.any |= offers;
    if (std::exchange(first, false)) offer.current = newest.id();
    if (!newest.current() || newest.id() != offer.current) offer.current = 0;
  }
  return offer;
}

absl::Status AdmitVersions(ServerGroup& servers) {
  v1::PublishRequest request;
  // Every server is heard out, so that none admits its share after the others have given theirs up.
  FARSTEP_ASSIGN_OR_RETURN(const auto answers,
                           servers.AskEach<v1::PublishReply>(request, servers.timeout()));
  absl::Status refusal;
  for (const auto& answer : answers) {
    if (!absl::IsResourceExhausted(answer.status())) FARSTEP_RETURN_IF_ERROR(answer.status());
    refusal.Update(answer.status());
  }
  if (refusal.ok()) return refusal;
  request.set_give_back(true);
  FARSTEP_RETURN_IF_ERROR(servers.Broadcast<v1::PublishReply>(request, servers.timeout()).status());
  return refusal;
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
