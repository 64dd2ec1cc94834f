// What gRPC leaves undone about sockets.

#ifndef FARSTEP_COMMON_NET_SOCKETS_H_
#define FARSTEP_COMMON_NET_SOCKETS_H_

#include <string>

namespace farstep {

// Raises the process's soft limit on open files to the hard one. The usual 1,024 would do for only
// 340 ranks, and gRPC 1.51 never accepts a connection again once it has run out.
void AllowAllDescriptors();

// Shuts down this process's connections to `peer`, which is in gRPC's notation, such as
// "ipv4:10.0.0.1:7070". Their owners see a broken connection, and still close the descriptors.
void ShutDownSocketsTo(const std::string& peer);
// The same for those whose local port is `port`.
void ShutDownSocketsAt(int port);

// While one lives, a child that is forked gives up its copies of the connections to `peer`, in the
// notation above. They would otherwise stay open, for the peer, after this process has died.
class CloseOnFork {
 public:
  explicit CloseOnFork(const std::string& peer);
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;
  ~CloseOnFork();

 private:
  const std::string peer_;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_SOCKETS_H_
