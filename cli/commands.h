// The subcommands of `farstep`. Each returns what went wrong, for main to print.

#ifndef FARSTEP_CLI_COMMANDS_H_
#define FARSTEP_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/estimate.h"
#include "farstep/credentials.h"
#include "farstep/types.h"

namespace farstep::cli {

struct ServeFlags {
  std::string listen = "127.0.0.1:7070";
  std::optional<int64_t> memory;
  std::optional<int64_t> reserve;
  std::optional<int> threads;
  std::string isa;
  std::string data_dir;
  std::string spill_dir;
  std::optional<int64_t> spill;
  double abandon_after = 30;
  Credentials credentials;
  std::string read_token_file;
  std::string tls_peer_ca;
  std::string failure_domain;
  bool insecure = false;
  bool ucx = false;
  bool no_shm = false;
  std::string log_format = "text";
  std::string metrics_listen;
  std::vector<std::string> stray_variables;  // To warn of.
};
absl::Status Serve(const ServeFlags& flags);

// The flags of every command that talks to servers.
struct ClientFlags {
  std::string servers = "127.0.0.1:7070";
  double timeout = 3;
  Credentials credentials;
};
absl::Status ShowStatus(const ClientFlags& flags, bool json);
// Until it is interrupted. A server that does not answer is shown, and is no error.
absl::Status WatchStatus(const ClientFlags& flags, double interval, bool json);
absl::Status RemoveJob(const ClientFlags& flags, const std::string& name);
absl::Status ConfirmJob(const ClientFlags& flags, const std::string& name);

struct DrainFlags {
  std::string to;
  bool degrade = false;
  bool undo = false;
  double wait = 600;
};
// `flags.servers` is the one server.
absl::Status Drain(const ClientFlags& flags, const DrainFlags& drain);

// `model` is a count or a path, and takes the place of the scenario's.
absl::Status ShowPlan(const std::string& model, Scenario scenario, bool json);

// What a server here would get from its variables and its file, if there are any.
using ServeSettings = absl::StatusOr<std::optional<ServeFlags>>;
// `root` is where /proc, /sys and /dev are found.
absl::Status Doctor(const ClientFlags& flags, const ServeSettings& settings,
                    const std::string& root, bool json);

struct BenchFlags {
  Transport transport = Transport::kAuto;
  int64_t size = 256 << 20;  // In bytes, of bf16 weights.
  int rounds = 5;
};
absl::Status Bench(const ClientFlags& client, const BenchFlags& flags, bool json);

struct MoveFlags {
  std::string to;
  double wait = 600;
};
absl::Status MoveJob(const ClientFlags& flags, const std::string& name, const MoveFlags& move);

struct SaveFlags {
  std::string folder;  // For one checkpoint. Otherwise `to` has the jobs' series.
  std::string to;
  bool stop_trainers = false;
  double wait = 300;
};
// Without a name, every named job that has taken a step.
absl::Status SaveJobs(const ClientFlags& flags, const std::string& name, const SaveFlags& save);
// Returns the step. Until then, SIGINT and SIGTERM cancel the save.
absl::StatusOr<int64_t> SaveJob(const ClientFlags& flags, const std::string& name,
                                const SaveFlags& save);

absl::Status InspectCheckpoint(const std::string& path, bool json);
absl::Status VerifyCheckpoint(const std::string& path);

struct ExportFlags {
  std::string out;
  std::string dtype;  // Empty: each tensor's own.
  std::string base;
  std::vector<std::string> fresh;  // Patterns for the tensors that the base is expected to lack.
  bool average = false;
  bool optimizer = false;
  bool trained_only = false;
};
absl::Status CheckExportFlags(const ExportFlags& flags);
// May become the Python package's exporter.
absl::Status ExportCheckpoint(const std::string& path, const ExportFlags& flags);
// Forks, so no thread may have been started. It returns in the child, and the parent exits as that
// does.
absl::Status ExportJob(const ClientFlags& client, const std::string& name, double wait,
                       const ExportFlags& flags);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_COMMANDS_H_
