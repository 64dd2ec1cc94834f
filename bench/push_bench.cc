// Times the client's push of bf16 gradients against the same bytes over one plain TCP connection,
// and prints the medians as JSON. bench/push.py runs it.
//
//   push_bench SERVER_ADDRESS PARAMETERS ROUNDS

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <vector>

#include "absl/strings/numbers.h"
#include "cli/samples.h"
#include "common/base/status.h"
#include "farstep/job.h"

namespace farstep {
namespace {

absl::Status SystemError(const char* call) {
  return Error(absl::StatusCode::kInternal, "{}: {}", call, std::strerror(errno));
}

bool SendAll(int socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent <= 0) return false;
    bytes = bytes.subspan(sent);
  }
  return true;
}

bool ReceiveAll(int socket, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t received = recv(socket, bytes.data(), bytes.size(), 0);
    if (received <= 0) return false;
    bytes = bytes.subspan(received);
  }
  return true;
}

// Acknowledges each `size` bytes until the sender hangs up. Like a server's slots, the destination
// is resident and in huge pages.
[[noreturn]] void RunReceiver(int socket, size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) _exit(1);
  madvise(memory, size, MADV_HUGEPAGE);
  const std::span destination(static_cast<std::byte*>(memory), size);
  std::ranges::fill(destination, std::byte{1});
  while (ReceiveAll(socket, destination) && SendAll(socket, destination.first(1))) continue;
  _exit(0);
}

// Forks a receiver and returns a connection to it, so it must run before any thread starts.
absl::StatusOr<int> ConnectToReceiver(size_t size) {
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof(loopback);
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, address, length) != 0 || listen(listener, 1) != 0 ||
      getsockname(listener, address, &length) != 0) {
    return SystemError("listen");
  }
  const int sender = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(sender, address, length) != 0) return SystemError("connect");
  const int receiver = accept(listener, nullptr, nullptr);
  if (receiver < 0) return SystemError("accept");
  close(listener);
  for (const int end : {sender, receiver}) {
    const int on = 1;
    setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }
  const pid_t child = fork();
  if (child < 0) return SystemError("fork");
  close(child == 0 ? sender : receiver);
  if (child == 0) RunReceiver(receiver, size);
  return sender;
}

absl::Status Run(const std::string& server, int64_t parameters, int rounds) {
  FARSTEP_ASSIGN_OR_RETURN(const int receiver, ConnectToReceiver(2 * parameters));
  std::vector<uint16_t> gradients = cli::RandomBf16(parameters);
  const auto bytes = std::as_bytes(std::span(gradients));

  FARSTEP_ASSIGN_OR_RETURN(const auto job,
                           Job::Open({.servers = {server}, .transport = Transport::kGrpc}));
  FARSTEP_ASSIGN_OR_RETURN(const auto ids, job->Add({{"w", {parameters}, Dtype::kBf16}}));
  const Buffer buffer{ids[0], gradients.data()};

  cli::Samples grpc;
  cli::Samples tcp;
  for (int round = 0; round <= rounds; ++round) {
    FARSTEP_RETURN_IF_ERROR(grpc.Time([&] {
      return job->Push({&buffer, 1}, /*sum=*/false).Wait();
    }));
    // A commit would start an update, which would compete with the other case for the CPUs.
    job->Abort("the round is over");
    FARSTEP_RETURN_IF_ERROR(job->Settle());
    FARSTEP_RETURN_IF_ERROR(tcp.Time([&] {
      std::byte reply{};
      const bool sent = SendAll(receiver, bytes) && ReceiveAll(receiver, {&reply, 1});
      return sent ? absl::OkStatus() : absl::InternalError("the TCP receiver hung up");
    }));
  }
  close(receiver);
  wait(nullptr);
  fmt::print("{{\"bytes\": {}, \"grpc_seconds\": {}, \"tcp_seconds\": {}}}\n", bytes.size(),
             grpc.Median(), tcp.Median());
  return absl::OkStatus();
}

}  // namespace
}  // namespace farstep

int main(int argc, char** argv) {
  int64_t parameters = 0;
  int rounds = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[2], &parameters) || !absl::SimpleAtoi(argv[3], &rounds) ||
      parameters < 1 || rounds < 1) {
    fmt::print(stderr, "usage: push_bench SERVER_ADDRESS PARAMETERS ROUNDS\n");
    return 2;
  }
  const absl::Status status = farstep::Run(argv[1], parameters, rounds);
  if (!status.ok()) fmt::print(stderr, "push_bench: {}\n", farstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
