#include "cli/serve.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "absl/strings/str_join.h"
#include "cli/metrics.h"
#include "client/transport/transport_selector.h"
#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/protocol/limits.h"
#include "kernels/cpu/kernels.h"
#include "server/server.h"
#include "server/transport/listener.h"

// jemalloc's settings. Frames are allocated by one thread and freed by another, so a few shared
// arenas keep less idle memory than one per thread would.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const char* malloc_conf;
const char* malloc_conf = "narenas:4,background_thread:true";

namespace farstep::cli {
namespace {

absl::Status CheckInstructionSet(const std::string& name) {
  const auto available = kernels::AvailableInstructionSets();
  if (name.empty() || std::ranges::count(available, name) > 0) return absl::OkStatus();
  return Invalid("this CPU cannot run --isa {}; it has {}", Quoted(name),
                 absl::StrJoin(available, ", ", absl::StreamFormatter()));
}

absl::Status CheckExposure(const ServeFlags& flags, const Secrets& secrets, const Warn& warn) {
  FARSTEP_ASSIGN_OR_RETURN(const Address address, ParseAddress(flags.listen));
  if (flags.ucx && !secrets.certificate.empty()) {
    warn("--ucx: TLS does not cover the gradients and weights of trainers that choose UCX");
  }
  if (address.IsLoopback()) return absl::OkStatus();
  if (flags.ucx && std::getenv("UCX_NET_DEVICES") == nullptr) {
    warn(
        "--ucx opens every network device, with no authentication of UCX's own; name those "
        "of a network that you trust in UCX_NET_DEVICES");
  }
  // TLS alone hides the traffic, but admits anyone.
  if (secrets.authorization.empty() && secrets.ca.empty()) {
    if (!flags.insecure) {
      return Invalid(
          "whoever can reach {} could read, change and remove every job; pass --token-file or "
          "--tls-client-ca, or --insecure in a network that you trust",
          flags.listen);
    }
    warn(fmt::format("--insecure: whoever can reach {} is admitted", flags.listen));
  } else if (secrets.certificate.empty()) {
    warn("without --tls-cert, the token and the weights cross the network unencrypted");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Budget(const ServeFlags& flags) {
  if (flags.memory) return *flags.memory;
  const int64_t available = server::AvailableMemory();
  const int64_t budget = server::BudgetWithin(available, flags.reserve);
  if (budget > 0 || !flags.reserve) return budget;
  return Invalid(
      "--reserve is {}, which leaves nothing of the {} that is available; raise the memory limit",
      FormatBytes(*flags.reserve), FormatBytes(available));
}

absl::StatusOr<std::shared_ptr<server::Disk>> OpenSpill(const ServeFlags& flags) {
  auto disk = server::Disk::Open(flags.spill_dir, flags.spill);
  FARSTEP_RETURN_IF_ERROR(At("--spill-dir", disk.status()));
  if (const int64_t free = (*disk)->Describe().free(); flags.spill > free) {
    LogWarning(
        "--spill is {}, but only {} is free on that disk now; jobs beyond that will be refused",
        FormatBytes(*flags.spill), FormatBytes(free));
  }
  return disk;
}

// A server calls the others as a trainer would, with its own token and certificate.
absl::StatusOr<Connector> ConnectToPeers(const ServeFlags& flags) {
  Credentials credentials = flags.credentials;
  if (!flags.tls_peer_ca.empty()) credentials.tls_ca = flags.tls_peer_ca;
  if (!credentials.tls_cert.empty() && credentials.tls_ca.empty()) {
    return OutOfOrder("it has no --tls-peer-ca with which to check the other's certificate");
  }
  return client::MakeConnector(credentials, flags.no_shm ? Transport::kGrpc : Transport::kAuto);
}

}  // namespace

absl::StatusOr<Secrets> CheckServeFlags(const ServeFlags& flags, const Warn& warn) {
  for (const std::string& name : flags.stray_variables) {
    warn(Printable(name) + " is set, but names no flag; see `farstep serve --help`");
  }
  if (flags.spill && flags.spill_dir.empty()) {
    return Invalid("--spill needs --spill-dir, the folder in which to take that space");
  }
  FARSTEP_ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(flags.credentials, flags.read_token_file));
  if (!flags.tls_peer_ca.empty()) {
    FARSTEP_RETURN_IF_ERROR(
        At("--tls-peer-ca", LoadSecrets({.tls_ca = flags.tls_peer_ca}).status()));
    if (secrets.certificate.empty()) return Invalid("--tls-peer-ca needs --tls-cert and --tls-key");
  }
  if (std::ssize(flags.failure_domain) > kMaxNameBytes) {
    return Invalid("--failure-domain may have {} bytes", kMaxNameBytes);
  }
  FARSTEP_RETURN_IF_ERROR(CheckExposure(flags, secrets, warn));
  FARSTEP_RETURN_IF_ERROR(CheckInstructionSet(flags.isa));
  FARSTEP_RETURN_IF_ERROR(Budget(flags).status());
  if (flags.memory > server::AvailableMemory()) {
    warn(fmt::format(
        "--memory is {}, but only {} is available now; jobs beyond that will be refused",
        FormatBytes(*flags.memory), FormatBytes(server::AvailableMemory())));
  }
  return secrets;
}

absl::Status Serve(const ServeFlags& flags) {
  if (flags.log_format == "json") LogAsJson();
  const Warn warn = [](const std::string& text) { Log(Severity::kWarning, text); };
  FARSTEP_ASSIGN_OR_RETURN(const Secrets secrets, CheckServeFlags(flags, warn));
  // Only a name that is available has passed the check.
  if (!flags.isa.empty()) std::ignore = kernels::ForceInstructionSet(flags.isa);
  server::ServerOptions options{.abandon_after = Seconds(flags.abandon_after)};
  FARSTEP_ASSIGN_OR_RETURN(options.memory, Budget(flags));
  if (!flags.data_dir.empty()) {
    auto folder = checkpoint::Folder::Make(flags.data_dir);
    FARSTEP_RETURN_IF_ERROR(At("--data-dir", folder.status()));
    if (!folder->Writable()) {
      LogWarning(
          "--data-dir {} cannot be written by user {}, so saves will stream through rank 0, which "
          "is slower",
          Quoted(folder->path()), geteuid());
    }
    options.data_dir = std::make_shared<checkpoint::Folder>(*std::move(folder));
  }
  options.threads = flags.threads.value_or(options.threads);

  // Before any thread starts, so that all inherit the mask.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // Whoever read the first line of output may have closed the pipe.
  std::signal(SIGPIPE, SIG_IGN);
  // A limit on the size of files must fail a save, and not end every job.
  std::signal(SIGXFSZ, SIG_IGN);

  if (!flags.spill_dir.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(options.spill, OpenSpill(flags));
  }
  if (!flags.failure_domain.empty()) options.host = flags.failure_domain;
  options.connect = ConnectToPeers(flags);
  server::Server server(options);
  FARSTEP_RETURN_IF_ERROR(server.spill_status());
  FARSTEP_ASSIGN_OR_RETURN(const auto listener,
                           server::Listener::Start(flags.listen, server, secrets, {},
                                                   {.shm = !flags.no_shm, .ucx = flags.ucx}));
  std::unique_ptr<Metrics> metrics;
  if (!flags.metrics_listen.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(metrics, Metrics::Start(flags.metrics_listen, server, *listener));
  }
  fmt::print("listening on {}\n", listener->address());
  if (metrics) fmt::print("metrics on http://{}/metrics\n", metrics->address());
  std::fflush(stdout);

  int signal = 0;
  sigwait(&stop_signals, &signal);
  LogInfo("stopping on {}", signal == SIGTERM ? "SIGTERM" : "SIGINT");
  server.Stop();
  return absl::OkStatus();
}

}  // namespace farstep::cli
