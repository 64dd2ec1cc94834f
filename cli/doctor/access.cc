// The checks of what a trainer needs to work with its servers: credentials, versions and a route.

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <array>
#include <cstdio>
#include <map>
#include <memory>
#include <set>
#include <sstream>

#include "absl/strings/str_join.h"
#include "cli/doctor/checks.h"
#include "cli/redundancy.h"
#include "client/transport/transport_selector.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/net/secrets.h"
#include "common/protocol/error_detail.h"

namespace farstep::cli {
namespace {

constexpr int kWarnDays = 30;
constexpr std::pair kLeastTorch{2, 8};

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

Owned<BIO> Stream(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// Of a file with several certificates, the first. `key` may be empty.
void CheckCertificate(const std::string& path, const std::string& pem, const std::string& key,
                      Findings& findings) {
  if (path.empty()) return;
  const Owned<X509> certificate(PEM_read_bio_X509(Stream(pem).get(), nullptr, nullptr, nullptr),
                                X509_free);
  if (!certificate) return findings.Fail(Quoted(path) + " is damaged", "copy it again");
  int days = 0;
  int seconds = 0;
  ASN1_TIME_diff(&days, &seconds, nullptr, X509_get0_notAfter(certificate.get()));
  const std::string term = fmt::format("{} is valid for {} more days", Quoted(path), days);
  if (days < 0 || seconds < 0) {
    findings.Fail(Quoted(path) + " has expired", "renew it");
  } else if (X509_cmp_current_time(X509_get0_notBefore(certificate.get())) > 0) {
    findings.Fail(Quoted(path) + " is not valid yet", "check this host's clock");
  } else if (days < kWarnDays) {
    findings.Warn(term, "renew it before a long run; the file is read only at the start");
  } else {
    findings.Ok(term);
  }
  if (key.empty()) return;
  const Owned<EVP_PKEY> own(PEM_read_bio_PrivateKey(Stream(key).get(), nullptr, nullptr, nullptr),
                            EVP_PKEY_free);
  if (!own || X509_check_private_key(certificate.get(), own.get()) != 1) {
    findings.Fail("the TLS key is not that of " + Quoted(path),
                  "give the key that it was made for");
  }
}

// A folder that others may not enter protects all that is below it.
bool OpenToAll(const std::string& file) {
  using std::filesystem::perms;
  std::error_code error;
  std::filesystem::path path = std::filesystem::canonical(file, error);
  for (perms needed = perms::others_read; !error; needed = perms::others_exec) {
    if ((status(path, error).permissions() & needed) == perms::none) return false;
    if (!path.has_relative_path()) return true;
    path = path.parent_path();
  }
  return false;
}

// By package. Without importing them, which takes seconds.
std::map<std::string, std::string> PythonPackages() {
  const Owned<FILE> python(popen(R"(cd / && python3 2>/dev/null -c '
from importlib.metadata import distributions
for name in "farstep", "torch":
    for found in distributions(name=name): print(name, found.version)')",
                                 "r"),
                           [](FILE* pipe) { pclose(pipe); });
  std::array<char, 4096> text{};
  const size_t size = python ? std::fread(text.data(), 1, text.size(), python.get()) : 0;
  std::istringstream lines(std::string(text.data(), size));
  std::map<std::string, std::string> versions;
  for (std::string name, version; lines >> name >> version;) versions.emplace(name, version);
  return versions;
}

// No reply says so. This call is not a reader's, and with any other token it finds no job.
bool HasReadOnlyToken(client::ServerClient& client, double timeout) {
  v1::WatchReply reply;
  return absl::IsPermissionDenied(client.Invoke({.request = v1::WatchRequest(),
                                                 .reply = reply,
                                                 .deadline = Clock::now() + Seconds(timeout)}));
}

void CheckServer(const Surveyed& surveyed, Findings& findings) {
  const auto& [client, status, server, listed] = surveyed;
  if (absl::IsUnauthenticated(status)) {
    return findings.Fail(client->address() + " refuses this host's token, or its lack of one",
                         "set FARSTEP_TOKEN_FILE to a copy of the server's --token-file");
  }
  if (ReasonOf(status) == v1::REASON_UNRESOLVED) {
    return findings.Fail(MessageOf(status),
                         "correct the name, or list IP addresses; a service's name resolves only "
                         "inside its cluster or network, and once it has a server");
  }
  if (!status.ok()) {
    return findings.Fail(MessageOf(status),
                         "start `farstep serve --listen 0.0.0.0:PORT` there and open the port; for "
                         "TLS, set FARSTEP_TLS_CA and list the name in the server's certificate");
  }
  findings.Ok(fmt::format("{} answers: {}, {}, {} free", client->address(),
                          Printable(server.version()), Printable(server.instruction_set()),
                          FormatBytes(server.memory_free())));
  if (server.version() != FARSTEP_VERSION) {
    findings.Warn(fmt::format("{} is version {}, and this command {}", client->address(),
                              Printable(server.version()), FARSTEP_VERSION),
                  "install one version on every host");
  }
  if (server.draining() != v1::DRAINING_NO) {
    findings.Warn(client->address() + " is being drained, and takes no new job",
                  "restart it, or run `farstep drain " + client->address() + " --undo`");
  }
}

// Whether the servers, which have one instruction set, could hold a job's replicas.
void CheckRoomForReplicas(const std::vector<Surveyed>& servers, Findings& findings) {
  std::set<uint64_t> incarnations;
  std::set<std::string> hosts;
  for (const Surveyed& server : servers) {
    if (!server.status.ok()) continue;
    if (!server.description.replicates()) {
      return findings.Ok(server.client->address() + " is too old for replicas=2");
    }
    incarnations.insert(server.description.incarnation());
    hosts.insert(server.description.host());
  }
  if (incarnations.size() < 2) return;
  findings.Ok(hosts.size() > 1
                  ? fmt::format("the servers are on {} hosts, so replicas=2 would outlast any one",
                                hosts.size())
                  : "the servers are on one host, so replicas=2 would outlast only a process");
}

void CheckJobsReplicas(const ClientFlags& flags, std::vector<Surveyed> servers,
                       Findings& findings) {
  const absl::StatusOr<Connector> connect = client::MakeConnector(flags.credentials);
  if (connect.ok()) SurveyReplicas(servers, *connect, flags.timeout);
  for (const SurveyedJob& job : JobsOn(servers)) {
    if (!job.replicated()) continue;
    const Redundancy found = RedundancyOf(job);
    if (found.state == "redundant" && found.notes.empty()) continue;
    findings.Warn(fmt::format("job {} is {}{}{}", Quoted(job.summary.name()), found.state,
                              found.notes.empty() ? "" : ": ", absl::StrJoin(found.notes, "; ")),
                  "restart the servers that have failed, and let the job take steps");
  }
}

}  // namespace

void CheckSecrets(const Credentials& files, const Secrets& secrets, Findings& findings) {
  CheckCertificate(files.tls_ca, secrets.ca, "", findings);
  CheckCertificate(files.tls_cert, secrets.certificate, secrets.key, findings);
  for (const std::string& path : {files.token_file, files.tls_key}) {
    if (!OpenToAll(path)) continue;
    findings.Warn("every user may read " + Quoted(path), "chmod o-r " + Quoted(path));
  }
}

Findings CheckCredentials(const Credentials& credentials) {
  Findings findings;
  const absl::StatusOr<Secrets> secrets = LoadSecrets(credentials);
  const absl::Status status =
      secrets.ok() ? client::MakeConnector(credentials).status() : secrets.status();
  if (!status.ok()) {
    findings.Fail(MessageOf(status),
                  "mend the flag, or FARSTEP_TOKEN_FILE, FARSTEP_TLS_CA, _TLS_CERT or _TLS_KEY");
    return findings;
  }
  if (!credentials.token_file.empty())
    findings.Ok(Quoted(credentials.token_file) + " holds a token");
  CheckSecrets(credentials, *secrets, findings);
  if (findings.list().empty()) findings.Ok("none, which will do for loopback and --insecure");
  return findings;
}

Findings CheckVersions() {
  Findings findings;
  findings.Ok("the command is " FARSTEP_VERSION);
  std::map<std::string, std::string> packages = PythonPackages();
  if (packages.contains("farstep") && packages["farstep"] != FARSTEP_VERSION) {
    findings.Warn("python3's farstep package is " + Printable(packages["farstep"]),
                  "install one version of both, or activate the environment that trains");
  }
  std::pair torch{0, 0};
  if (std::sscanf(packages["torch"].c_str(), "%d.%d", &torch.first, &torch.second) != 2) {
    findings.Ok("python3 has no PyTorch; a server needs none");
  } else if (torch < kLeastTorch) {
    findings.Warn(
        "python3's PyTorch is " + Printable(packages["torch"]) + ", too old to train with",
        fmt::format("pip install 'torch>={}.{}'", kLeastTorch.first, kLeastTorch.second));
  } else {
    findings.Ok("python3's PyTorch is " + Printable(packages["torch"]));
  }
  return findings;
}

Findings CheckServers(const ClientFlags& flags) {
  Findings findings;
  if (flags.servers.empty()) {
    findings.Ok("none asked; list them in --servers or FARSTEP_SERVERS");
    return findings;
  }
  const absl::StatusOr<std::vector<Surveyed>> servers = Survey(flags);
  if (!servers.ok()) {
    findings.Fail("none asked: " + MessageOf(servers.status()), "mend that, and run this again");
    return findings;
  }
  std::map<uint64_t, std::string> seen;
  std::set<std::string> kernels;
  for (const Surveyed& server : *servers) {
    CheckServer(server, findings);
    if (!server.status.ok()) continue;
    kernels.insert(Printable(server.description.instruction_set()));
    const std::string& address = server.client->address();
    if (!flags.credentials.token_file.empty() && HasReadOnlyToken(*server.client, flags.timeout)) {
      findings.Ok(address +
                  " knows the token as its read-only one, which will do for readers and status, "
                  "but not for trainers");
    }
    if (const auto [first, added] = seen.emplace(server.description.incarnation(), address);
        !added) {
      findings.Fail(fmt::format("{} and {} are the same server", first->second, address),
                    "list it once");
    }
  }
  if (kernels.size() > 1) {
    findings.Warn("the servers' instruction sets differ: " + absl::StrJoin(kernels, ", "),
                  "for replicas, and for results that do not depend on the placement, give all "
                  "the same --isa");
  } else {
    CheckRoomForReplicas(*servers, findings);
  }
  CheckJobsReplicas(flags, *servers, findings);
  return findings;
}

}  // namespace farstep::cli
