#ifndef FARSTEP_COMMON_NET_ADDRESS_H_
#define FARSTEP_COMMON_NET_ADDRESS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace farstep {

struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;

  // Whether only this machine can reach it. Of names, only "localhost" counts.
  bool IsLoopback() const;
};

// Reads HOST:PORT.
absl::StatusOr<Address> ParseAddress(const std::string& text);

// How a client lists a server: HOST:PORT, or NAME@IP:PORT for one of the addresses of a name.
struct ServerAddress {
  std::string name;  // What the certificate must name, unless that is the host.
  Address address;

  std::string ToString() const;
  // NAME:PORT, whether or not it is pinned to an address.
  std::string Unpinned() const;
};

absl::StatusOr<ServerAddress> ParseServer(const std::string& text);

// Splits a list at commas and white space.
std::vector<std::string> SplitAddresses(const std::string& list);

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_ADDRESS_H_
