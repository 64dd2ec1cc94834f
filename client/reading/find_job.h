#ifndef FARSTEP_CLIENT_READING_FIND_JOB_H_
#define FARSTEP_CLIENT_READING_FIND_JOB_H_

#include <string>
#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

// Finds where the job of `options.name` is whole, starting from these addresses, and changes
// nothing there. It goes on to the servers that those name, and passes over the ones that do not
// answer. The result has no epoch. NOT_FOUND says what was seen instead.
absl::StatusOr<v1::JoinInfo> FindJob(const JobOptions& options, std::vector<std::string> addresses);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_READING_FIND_JOB_H_
