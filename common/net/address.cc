#include "common/net/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace farstep {

bool Address::IsLoopback() const {
  in_addr number{};
  if (inet_pton(AF_INET, host.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

absl::StatusOr<Address> ParseAddress(const std::string& text) {
  const size_t colon = text.rfind(':');
  Address address{.host = text.substr(0, colon)};
  const std::string port = colon == std::string::npos ? "" : text.substr(colon + 1);
  const bool bracketed =
      address.host.size() > 2 && address.host.starts_with('[') && address.host.ends_with(']');
  const std::string_view punctuation = bracketed ? "[]:.%-_" : ".-_";
  const bool plain = std::ranges::all_of(address.host, [&](char c) {
    return absl::ascii_isalnum(c) || punctuation.find(c) != std::string_view::npos;
  });
  // SimpleAtoi alone would take a sign and white space, which gRPC does not.
  if (address.host.empty() || !plain || !std::ranges::all_of(port, absl::ascii_isdigit) ||
      !absl::SimpleAtoi(port, &address.port) || address.port > 65535) {
    return Invalid("{} is not an address; write HOST:PORT, as in 127.0.0.1:7070 or [::1]:7070",
                   Quoted(text));
  }
  return address;
}

std::string ServerAddress::ToString() const {
  return fmt::format("{}{}{}:{}", name, name.empty() ? "" : "@", address.host, address.port);
}

std::string ServerAddress::Unpinned() const {
  return fmt::format("{}:{}", name.empty() ? address.host : name, address.port);
}

absl::StatusOr<ServerAddress> ParseServer(const std::string& text) {
  const size_t at = text.find('@');
  const bool pinned = at != std::string::npos && ParseAddress(text.substr(0, at) + ":0").ok();
  FARSTEP_ASSIGN_OR_RETURN(Address address, ParseAddress(pinned ? text.substr(at + 1) : text));
  return ServerAddress{pinned ? text.substr(0, at) : "", std::move(address)};
}

std::vector<std::string> SplitAddresses(const std::string& list) {
  return absl::StrSplit(list, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty());
}

}  // namespace farstep
