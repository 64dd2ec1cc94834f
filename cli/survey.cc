#include "cli/survey.h"

#include <future>

#include "client/cluster/discovery.h"
#include "common/base/status.h"
#include "common/net/address.h"

namespace farstep::cli {
namespace {

std::vector<Surveyed> SurveyEntry(const std::string& entry, const Connector& connect,
                                  Clock::duration timeout) {
  std::vector<Surveyed> servers;
  for (const auto& [address, status] : client::Discover(entry, connect, timeout, nullptr)) {
    const auto client = std::make_shared<client::ServerClient>(address, connect(address));
    servers.push_back(status.ok() ? Survey(client, timeout) : Surveyed{client, status});
  }
  return servers;
}

}  // namespace

bool IsSilence(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

Surveyed Survey(const std::shared_ptr<client::ServerClient>& client, Clock::duration timeout) {
  Surveyed server{client};
  server.status = client->Invoke({.request = v1::DescribeRequest(),
                                  .reply = server.description,
                                  .deadline = Clock::now() + timeout});
  return server;
}

absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags) {
  FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector(flags.credentials));
  return Survey(flags, connect);
}

absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags, const Connector& connect) {
  const std::vector<std::string> entries = SplitAddresses(flags.servers);
  if (entries.empty()) return Invalid("--servers lists no server");
  for (const std::string& entry : entries) FARSTEP_RETURN_IF_ERROR(ParseServer(entry).status());
  return Survey(entries, connect, Seconds(flags.timeout));
}

std::vector<Surveyed> Survey(const std::vector<std::string>& entries, const Connector& connect,
                             Clock::duration timeout) {
  std::vector<std::future<std::vector<Surveyed>>> parts;
  parts.reserve(entries.size());
  for (const std::string& entry : entries) {
    parts.push_back(std::async(std::launch::async, SurveyEntry, entry, connect, timeout));
  }
  std::vector<Surveyed> servers;
  for (auto& part : parts) std::ranges::move(part.get(), std::back_inserter(servers));
  return servers;
}

}  // namespace farstep::cli
