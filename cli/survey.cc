#include "cli/survey.h"

#include <thread>

#include "client/transport/route.h"
#include "common/address.h"
#include "common/status.h"

namespace farstep::cli {

absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags) {
  FARSTEP_ASSIGN_OR_RETURN(const client::Connector connect,
                           client::MakeConnector(flags.credentials));
  std::vector<Surveyed> servers;
  for (const std::string& address : SplitAddresses(flags.servers)) {
    FARSTEP_RETURN_IF_ERROR(ParseAddress(address).status());
    servers.push_back({std::make_unique<client::Link>(address, connect(address))});
  }
  if (servers.empty()) return Invalid("--servers lists no server");
  std::vector<std::thread> threads;
  threads.reserve(servers.size());
  for (Surveyed& server : servers) {
    threads.emplace_back([&] {
      server.status = server.link->Invoke({.request = v1::DescribeRequest(),
                                           .reply = server.description,
                                           .deadline = Clock::now() + Seconds(flags.timeout)});
    });
  }
  for (std::thread& thread : threads) thread.join();
  return servers;
}

}  // namespace farstep::cli
