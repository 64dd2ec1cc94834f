// Which servers a list of addresses stands for.
//
// Addresses that answer with one incarnation are one server. A name with one server stays as it is,
// for each rank to resolve in its own way. A name with several becomes NAME@IP:PORT for each, in
// the order of their numbers, so that all ranks reach the ones that the leader found.
//
// A name that answers in full over only one of IPv4 and IPv6 has its silent addresses taken for the
// same servers, unless they outnumber those that answer.

#ifndef FARSTEP_CLIENT_CLUSTER_DISCOVERY_H_
#define FARSTEP_CLIENT_CLUSTER_DISCOVERY_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/transport_selector.h"
#include "farstep/job.h"

namespace farstep::client {

// A mistyped address should not cost the whole timeout.
inline constexpr std::chrono::seconds kConnectTimeout{10};

struct Discovered {
  std::string address;
  absl::Status status;  // Also OK if it has not been asked.
};

// For one entry of a list. `cancelled` may be empty, and is polled by the calling thread.
std::vector<Discovered> Discover(const std::string& address, const Connector& connect,
                                 Clock::duration timeout, const std::function<bool()>& cancelled);

// For a whole list. An address that does not answer is an error.
absl::StatusOr<std::vector<std::string>> DiscoverAll(const std::vector<std::string>& addresses,
                                                     const JobOptions& options);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_DISCOVERY_H_
