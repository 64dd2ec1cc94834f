#ifndef FARSTEP_CLIENT_LIFECYCLE_OPERATOR_SAVE_H_
#define FARSTEP_CLIENT_LIFECYCLE_OPERATOR_SAVE_H_

#include <cstdint>
#include <string>

#include "client/cluster/server_group.h"

namespace farstep::client {

struct SaveTarget {
  std::string folder;
  // The folder is the one that the trainers give as checkpoint=, and the save joins the job's
  // series there. Nothing is pruned.
  bool series = false;
};

// Saves the last commit of the job at `home`, which has no epoch, and returns its step. It fences
// nobody, follows the job if that moves, and begins again if the trainers end its snapshot. It
// waits for up to `options.timeout` for trainers to leave the job in a state that can be saved.
// `options` has a way to connect.
absl::StatusOr<int64_t> SaveAsOperator(const JobOptions& options, const v1::JoinInfo& home,
                                       const SaveTarget& target);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_OPERATOR_SAVE_H_
