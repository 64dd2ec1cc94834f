// The leader's part in publishing versions for readers.

#ifndef FARSTEP_CLIENT_COORDINATION_PUBLISHING_H_
#define FARSTEP_CLIENT_COORDINATION_PUBLISHING_H_

#include <cstdint>

#include "client/cluster/server_group.h"

namespace farstep::client {

// Refuses a server that would pass over a publication.
absl::Status CheckServersPublish(ServerGroup& servers, const Descriptions& descriptions);

// What every one of a job's servers offers to readers.
struct Offer {
  bool any = false;
  uint64_t current = 0;  // The id of a version that has the job's present weights, or zero.
};
Offer OfferOf(const ServerGroup& servers, const Descriptions& descriptions);

// Admits the memory of two versions of the registered tensors, on all servers or on none.
absl::Status AdmitVersions(ServerGroup& servers);

// With a new id, unless one is given.
v1::Publication NextPublication(ServerGroup& servers, uint64_t id = 0);

// Publishes the job's present weights, unless they are on offer. No rank has a push under way.
// `only_first` does nothing if any version is.
absl::Status PublishNow(ServerGroup& servers, bool only_first = false);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_PUBLISHING_H_
