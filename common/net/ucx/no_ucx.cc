#include "common/net/ucx/session.h"

namespace farstep::ucx {

absl::StatusOr<std::shared_ptr<Context>> Context::Open(bool) {
  return absl::UnimplementedError(
      "this build has no UCX; install its headers (libucx-dev), and build Farstep again");
}

}  // namespace farstep::ucx
