#include "common/net/shm.h"

#include <fcntl.h>
#include <google/protobuf/message.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep {
namespace {

constexpr int64_t kBufferBytes = kMaxPayloadBytes + kMaxHeadBytes;

struct Sizes {
  uint32_t head = 0;
  uint32_t payload = 0;
};

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

absl::Status Broken(std::string_view why) {
  return Error(absl::StatusCode::kUnavailable, "shared memory: {}", why);
}

absl::Status Cannot(const char* verb) {
  return Broken(fmt::format("cannot {}: {}", verb, std::generic_category().message(errno)));
}

Descriptor NewSocket() { return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

// Calls bind or connect. A path that begins with zero is in the abstract namespace.
bool AtName(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
            const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return socket.get() >= 0 && call(socket.get(), reinterpret_cast<sockaddr*>(&address), size) == 0;
}

}  // namespace

absl::StatusOr<Descriptor> ShmLane::Listen(const std::string& name) {
  Descriptor socket = NewSocket();
  if (AtName(bind, socket, name) && listen(socket.get(), SOMAXCONN) == 0) return socket;
  return Cannot("listen on a local socket");
}

absl::StatusOr<std::unique_ptr<ShmLane>> ShmLane::Connect(const std::string& name,
                                                          const std::string& key,
                                                          const std::string& proof,
                                                          const GiveUp& give_up) {
  auto lane = std::make_unique<ShmLane>(NewSocket());
  if (!AtName(connect, lane->socket_, name)) {
    return errno == ECONNREFUSED ? Broken(
                                       "the server is on another host, or in another network "
                                       "namespace")
                                 : Cannot("reach the server's local socket");
  }
  const Descriptor memory(memfd_create("farstep", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (memory.get() < 0 || ftruncate(memory.get(), kBufferBytes) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return Cannot("make a buffer");
  }
  FARSTEP_RETURN_IF_ERROR(lane->Map(memory));
  lane->pinnable_.emplace(std::span(lane->buffer_, kFrameBytes));
  FARSTEP_RETURN_IF_ERROR(lane->Write(std::as_bytes(std::span(key)), &memory));
  std::string answer(kKeyBytes, 0);
  FARSTEP_RETURN_IF_ERROR(lane->Read(std::as_writable_bytes(std::span(answer)), give_up));
  if (answer != proof) return Broken("the local socket is not the server's");
  return lane;
}

ShmLane::ShmLane(Descriptor socket) : socket_(std::move(socket)) {
  const timeval interval{.tv_usec = std::chrono::microseconds(kPollInterval).count()};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket_.get(), SOL_SOCKET, option, &interval, sizeof(interval));
  }
}

ShmLane::~ShmLane() {
  // A forked worker's copy of the descriptor would otherwise keep it open.
  Close();
  pinnable_.reset();
  if (buffer_ != nullptr) munmap(buffer_, kBufferBytes);
}

absl::Status ShmLane::Admit(const std::function<std::string(const std::string&)>& take_proof,
                            const GiveUp& give_up) {
  std::string key(kKeyBytes, 0);
  Descriptor memory;
  FARSTEP_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(key)), give_up, &memory));
  const std::string proof = take_proof(key);
  if (proof.empty()) return Broken("the key is wrong");
  // Touching a page past the end of a buffer that has shrunk would kill the server.
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &status) != 0 ||
      status.st_size != kBufferBytes) {
    return Broken("the buffer is not sealed at its size");
  }
  FARSTEP_RETURN_IF_ERROR(Map(memory));
  return Write(std::as_bytes(std::span(proof)));
}

absl::Status ShmLane::Map(const Descriptor& memory) {
  void* mapped = mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapped == MAP_FAILED) return Cannot("map a buffer");
  madvise(mapped, kBufferBytes, MADV_DONTFORK);
  buffer_ = static_cast<std::byte*>(mapped);
  return absl::OkStatus();
}

absl::Status ShmLane::Write(std::span<const std::byte> bytes, const Descriptor* attached) {
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  Control control;
  if (attached != nullptr) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    const int number = attached->get();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &number, sizeof(int));
  }
  // The ends take turns, so the socket always has room.
  const bool sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
  return sent ? absl::OkStatus() : Cannot("send");
}

absl::Status ShmLane::Read(std::span<std::byte> bytes, const GiveUp& give_up,
                           Descriptor* attached) {
  for (;;) {
    if (pollfd readable{socket_.get(), POLLIN}; !give_up) poll(&readable, 1, -1);
    iovec part{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    Control control;
    if (attached != nullptr) {
      message.msg_control = control.bytes.data();
      // Without the padding, in which a second descriptor would fit.
      message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    const ssize_t size = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
    if (size < 0) {
      if (errno != EAGAIN && errno != EINTR) return Cannot("receive");
      if (give_up) FARSTEP_RETURN_IF_ERROR(give_up());
      continue;
    }
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message);
        attached != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof(int));
      *attached = Descriptor(number);
    }
    return size == std::ssize(bytes) ? absl::OkStatus() : Broken("the other end has closed");
  }
}

absl::Status ShmLane::Send(const google::protobuf::Message& head, int64_t payload_bytes) {
  if (!head.SerializeToArray(buffer_ + kMaxPayloadBytes, kMaxHeadBytes)) {
    return Broken("a message is too large");
  }
  const Sizes sizes{static_cast<uint32_t>(head.GetCachedSize()),
                    static_cast<uint32_t>(payload_bytes)};
  return Write(std::as_bytes(std::span(&sizes, 1)));
}

absl::StatusOr<std::span<const std::byte>> ShmLane::Receive(google::protobuf::Message& head,
                                                            const GiveUp& give_up) {
  Sizes sizes;
  FARSTEP_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(&sizes, 1)), give_up));
  const auto* text = reinterpret_cast<const char*>(buffer_ + kMaxPayloadBytes);
  // From a copy, since the parser counts on its input staying as it is.
  if (sizes.head > kMaxHeadBytes || sizes.payload > kMaxPayloadBytes ||
      !head.ParseFromString(std::string(text, sizes.head))) {
    return Broken("a message is malformed");
  }
  return std::span<const std::byte>(buffer_, sizes.payload);
}

void ShmLane::Close() const { shutdown(socket_.get(), SHUT_RDWR); }

bool ShmLane::closed() const {
  pollfd hung_up{socket_.get(), POLLRDHUP};
  return poll(&hung_up, 1, 0) > 0;
}

}  // namespace farstep
