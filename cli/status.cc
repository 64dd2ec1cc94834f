#include "common/status.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/survey.h"
#include "cli/table.h"
#include "common/bytes.h"

namespace farstep::cli {
namespace {

std::vector<std::string> TransportsOf(const v1::DescribeReply& server) {
  std::vector<std::string> names = {"grpc"};
  for (const int transport : server.transports()) {
    if (transport == v1::TRANSPORT_SHM) names.emplace_back("shm");
    if (transport == v1::TRANSPORT_UCX) names.emplace_back("ucx");
  }
  return names;
}

void PrintServers(const std::vector<Surveyed>& servers) {
  std::vector<Row> rows = {
      {"SERVER", "VERSION", "KERNEL", "THREADS", "USED", "FREE", "BUDGET", "OFFERS"}};
  for (const auto& [link, status, server] : servers) {
    if (!status.ok()) {
      rows.push_back({link->address(), absl::IsUnauthenticated(status) ? "refused" : "no answer"});
      continue;
    }
    rows.push_back({link->address(), Printable(server.version()),
                    Printable(server.instruction_set()), std::to_string(server.threads()),
                    FormatBytes(server.memory_used()), FormatBytes(server.memory_free()),
                    FormatBytes(server.memory_budget()), absl::StrJoin(TransportsOf(server), ",")});
  }
  PrintTable(rows);
}

// One row per job, summed over its servers.
void PrintJobs(const std::vector<Surveyed>& servers) {
  std::map<std::pair<std::string, uint64_t>, std::vector<v1::JobSummary>> jobs;
  for (const Surveyed& server : servers) {
    for (const v1::JobSummary& job : server.description.jobs()) {
      jobs[{job.name(), job.id()}].push_back(job);
    }
  }
  fmt::print("\n");
  if (jobs.empty()) return fmt::print("no jobs\n");
  std::vector<Row> rows = {{"JOB", "ID", "STEP", "TENSORS", "PARAMETERS", "MEMORY", "SERVERS",
                            "RANKS ATTACHED", "TRANSPORT"}};
  for (const auto& [key, shares] : jobs) {
    int64_t parameters = 0;
    int64_t memory = 0;
    std::set<std::string> carriers;
    for (const v1::JobSummary& share : shares) {
      parameters += share.parameters();
      memory += share.memory();
      carriers.insert(share.carriers().begin(), share.carriers().end());
    }
    const v1::JobSummary& job = shares[0];
    rows.push_back({Printable(job.name()) + (job.keep() ? "" : " (unnamed)") +
                        (job.arriving() ? " (arriving)" : ""),
                    fmt::format("{:016x}", job.id()), std::to_string(job.step()),
                    std::to_string(job.tensors()), std::to_string(parameters), FormatBytes(memory),
                    std::to_string(shares.size()),
                    fmt::format("{} of {}", job.holders(), job.ranks()),
                    carriers.empty() ? "-" : Printable(absl::StrJoin(carriers, ", "))});
  }
  PrintTable(rows);
}

nlohmann::ordered_json ToJson(const Surveyed& surveyed) {
  if (!surveyed.status.ok()) {
    return {{"address", surveyed.link->address()}, {"error", MessageOf(surveyed.status)}};
  }
  const v1::DescribeReply& server = surveyed.description;
  auto jobs = nlohmann::ordered_json::array();
  for (const v1::JobSummary& job : server.jobs()) {
    jobs.push_back({{"name", job.name()},
                    {"id", fmt::format("{:016x}", job.id())},
                    {"named", job.keep()},
                    {"step", job.step()},
                    {"tensors", job.tensors()},
                    {"parameters", job.parameters()},
                    {"memory", job.memory()},
                    {"ranks", job.ranks()},
                    {"ranks_attached", job.holders()},
                    {"arriving", job.arriving()},
                    {"transports", std::vector(job.carriers().begin(), job.carriers().end())}});
  }
  return {{"address", surveyed.link->address()},
          {"version", server.version()},
          {"isa", server.instruction_set()},
          {"threads", server.threads()},
          {"memory_budget", server.memory_budget()},
          {"memory_used", server.memory_used()},
          {"memory_free", server.memory_free()},
          {"transports", TransportsOf(server)},
          {"jobs", jobs}};
}

}  // namespace

absl::Status ShowStatus(const ClientFlags& flags, bool json) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  if (json) {
    nlohmann::ordered_json report;
    for (const Surveyed& server : servers) report["servers"].push_back(ToJson(server));
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  } else {
    PrintServers(servers);
    PrintJobs(servers);
  }
  std::fflush(stdout);
  for (const Surveyed& server : servers) FARSTEP_RETURN_IF_ERROR(server.status);
  return absl::OkStatus();
}

}  // namespace farstep::cli
