// What `farstep serve` checks before it starts, and `farstep doctor` too.

#ifndef FARSTEP_CLI_SERVE_H_
#define FARSTEP_CLI_SERVE_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "common/net/secrets.h"

namespace farstep::cli {

using Warn = std::function<void(const std::string&)>;

// Covers all but the folders and the ports, and changes nothing. Returns the flags' secrets.
absl::StatusOr<Secrets> CheckServeFlags(const ServeFlags& flags, const Warn& warn);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_SERVE_H_
