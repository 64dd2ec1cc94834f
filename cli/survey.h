#ifndef FARSTEP_CLI_SURVEY_H_
#define FARSTEP_CLI_SURVEY_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "client/cluster/server_client.h"
#include "client/transport/transport_selector.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::cli {

struct Surveyed {
  std::shared_ptr<client::ServerClient> client;
  absl::Status status;
  v1::DescribeReply description;
  bool listed = true;  // Otherwise only a job has named it.
};

// Whether a server has not answered, as opposed to having refused.
bool IsSilence(const absl::Status& status);

// Asks all servers at once to describe themselves, also each of a name that stands for several. One
// that fails does not affect the others.
absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags);
// With credentials that have been read already.
absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags, const Connector& connect);
std::vector<Surveyed> Survey(const std::vector<std::string>& entries, const Connector& connect,
                             Clock::duration timeout);
// One server, again. Its description is empty if it does not answer.
Surveyed Survey(const std::shared_ptr<client::ServerClient>& client, Clock::duration timeout);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_SURVEY_H_
