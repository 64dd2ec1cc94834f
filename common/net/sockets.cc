#include "common/net/sockets.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/descriptor.h"

namespace farstep {
namespace {

// "HOST:PORT" without brackets, or nothing if the descriptor is not a connected IP socket.
std::string PeerOf(int descriptor) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getpeername(descriptor, address, &size) != 0 ||
      getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "";
  }
  // gRPC reaches IPv4 addresses through IPv6 sockets.
  return fmt::format("{}:{}", std::string(absl::StripPrefix(host.data(), "::ffff:")), port.data());
}

bool IsConnectedAt(int descriptor, int port) {
  sockaddr_in6 local{};  // IPv4 has its family and port in the same places.
  auto* address = reinterpret_cast<sockaddr*>(&local);
  socklen_t size = sizeof(local);
  return getsockname(descriptor, address, &size) == 0 &&
         (local.sin6_family == AF_INET || local.sin6_family == AF_INET6) &&
         ntohs(local.sin6_port) == port && getpeername(descriptor, address, &size) == 0;
}

std::string FromGrpcNotation(const std::string& peer) {
  return absl::StrReplaceAll(
      peer,
      {{"ipv4:", ""}, {"ipv6:", ""}, {"[", ""}, {"]", ""}, {"%5B", ""}, {"%5D", ""}, {"%25", "%"}});
}

std::vector<int> OpenDescriptors() {
  std::vector<int> descriptors;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    int descriptor = -1;
    if (absl::SimpleAtoi(entry.path().filename().string(), &descriptor))
      descriptors.push_back(descriptor);
  }
  // The listing takes a descriptor. If there is none left, every number is in use.
  if (error == std::errc::too_many_files_open) {
    descriptors.resize(getdtablesize());
    std::iota(descriptors.begin(), descriptors.end(), 0);
  }
  return descriptors;
}

// The peers of every CloseOnFork. The mutex is held across a fork, so the child's copy is whole.
struct ForkList {
  std::mutex mutex;
  std::multiset<std::string> peers;
};

ForkList& TheForkList() {
  static auto* const kList = new ForkList;
  return *kList;
}

void CloseInChild() {
  ForkList& list = TheForkList();
  const std::multiset<std::string> peers = std::exchange(list.peers, {});
  list.mutex.unlock();
  if (peers.empty()) return;
  // The numbers stay taken, since their owners may yet close them.
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (const int descriptor : OpenDescriptors()) {
    if (peers.contains(PeerOf(descriptor))) dup3(nothing.get(), descriptor, O_CLOEXEC);
  }
}

void ShutDownIf(const std::function<bool(int descriptor)>& chosen) {
  for (const int descriptor : OpenDescriptors()) {
    if (!chosen(descriptor)) continue;
    // Another thread may close the descriptor and reuse its number, but not this copy's.
    const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0 && errno == EMFILE) shutdown(descriptor, SHUT_RDWR);
    if (copy < 0) continue;
    if (chosen(copy)) shutdown(copy, SHUT_RDWR);
    close(copy);
  }
}

}  // namespace

void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void ShutDownSocketsTo(const std::string& peer) {
  const std::string wanted = FromGrpcNotation(peer);
  if (wanted.empty()) return;
  ShutDownIf([&](int descriptor) { return PeerOf(descriptor) == wanted; });
}

void ShutDownSocketsAt(int port) {
  ShutDownIf([&](int descriptor) { return IsConnectedAt(descriptor, port); });
}

CloseOnFork::CloseOnFork(const std::string& peer) : peer_(FromGrpcNotation(peer)) {
  ForkList& list = TheForkList();
  [[maybe_unused]] static const int kRegistered = pthread_atfork(
      [] { TheForkList().mutex.lock(); }, [] { TheForkList().mutex.unlock(); }, CloseInChild);
  const std::scoped_lock lock(list.mutex);
  // PeerOf gives the empty name to every file.
  if (!peer_.empty()) list.peers.insert(peer_);
}

CloseOnFork::~CloseOnFork() {
  ForkList& list = TheForkList();
  const std::scoped_lock lock(list.mutex);
  list.peers.extract(peer_);
}

}  // namespace farstep
