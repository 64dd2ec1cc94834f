#ifndef FARSTEP_TESTS_SIMULATION_NETWORK_H_
#define FARSTEP_TESTS_SIMULATION_NETWORK_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "server/server.h"

namespace farstep::simulation {

// A server, a rank or a reader.
struct Process {
  int server = -1;   // Its index, if it is one.
  int trainer = -1;  // Counts the launches, if it is a rank.
  int rank = -1;
  bool dead = false;
};

// Real servers behind links that lose, repeat, delay and reorder messages, and that can be cut.
// Like all of the simulation it needs no locks, since its threads take turns.
class Network {
 public:
  // Server i is at "i:1", on hosts[i]. One message in `mishaps_one_in` goes wrong; zero is none.
  Network(std::vector<std::string> hosts, int mishaps_one_in);
  // Every caller has ended.
  ~Network();

  static std::string AddressOf(int server) { return std::to_string(server) + ":1"; }
  int size() const { return static_cast<int>(hosts_.size()); }
  const std::string& host(int server) const { return hosts_[server]; }

  // The process's way to the servers.
  Connector From(const std::shared_ptr<Process>& process);

  void Kill(int server);
  void Start(int server);
  bool IsUp(int server) const { return servers_[server].server != nullptr; }
  // These two reach a server that is up, whatever the links.
  v1::DescribeReply Describe(int server) const;
  absl::Status Tell(int server, const Call& call) const;

  // While it says so, nothing passes between the two, and neither hears why.
  std::function<bool(const Process& caller, int server)> cut;
  // Is called before each message but a ping is sent, and again before its reply is.
  std::function<void()> on_message;

 private:
  class Line;
  struct Running {
    std::shared_ptr<Process> process;
    std::shared_ptr<server::Server> server;
  };
  struct Message;

  absl::Status Carry(const std::shared_ptr<Process>& caller, int server, const Call& call);
  absl::Status AwaitLink(const Process& caller, int server, const Call& call) const;
  absl::Status Handle(int server, Message& message, const Call& limits);
  void RepeatLater(const std::shared_ptr<Process>& caller, int server, const Call& call);

  const std::vector<std::string> hosts_;
  const int mishaps_one_in_;
  std::vector<Running> servers_;
  std::vector<std::shared_ptr<server::Server>> killed_;
  std::vector<std::thread> repeats_;
  bool closing_ = false;
};

// A random time of up to so many seconds.
Clock::duration UpTo(double seconds);

}  // namespace farstep::simulation

#endif  // FARSTEP_TESTS_SIMULATION_NETWORK_H_
