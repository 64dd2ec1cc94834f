#ifndef FARSTEP_CLI_SURVEY_H_
#define FARSTEP_CLI_SURVEY_H_

#include <memory>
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
};

// Asks all servers at once to describe themselves, also each of a name that stands for several. One
// that fails does not affect the others.
absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags);
// With credentials that have been read already.
absl::StatusOr<std::vector<Surveyed>> Survey(const ClientFlags& flags, const Connector& connect);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_SURVEY_H_
