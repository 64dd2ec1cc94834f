#include "common/base/status.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "absl/strings/str_join.h"
#include "cli/readers.h"
#include "cli/redundancy.h"
#include "cli/table.h"
#include "common/base/bytes.h"

namespace farstep::cli {
namespace {

struct Fleet {
  // A server that is listed twice, by whatever names, keeps its first place.
  std::vector<Surveyed> servers;
  std::vector<SurveyedJob> jobs;  // Those that they have some of.
};

absl::StatusOr<Fleet> LookAtFleet(const ClientFlags& flags, const Connector& connect) {
  FARSTEP_ASSIGN_OR_RETURN(std::vector<Surveyed> asked, Survey(flags, connect));
  std::set<std::string> addresses;
  std::set<uint64_t> incarnations;
  Fleet fleet;
  for (const Surveyed& server : asked) {
    if (!addresses.insert(server.client->address()).second) continue;
    if (server.status.ok() && !incarnations.insert(server.description.incarnation()).second)
      continue;
    fleet.servers.push_back(server);
  }
  SurveyReplicas(asked, connect, flags.timeout);
  fleet.jobs = JobsOn(asked);
  std::erase_if(fleet.jobs, [](const SurveyedJob& job) {
    return std::ranges::none_of(job.shares, &Share::listed) &&
           std::ranges::none_of(job.outdated, &Share::listed);
  });
  return fleet;
}

std::vector<std::string> TransportsOf(const v1::DescribeReply& server) {
  std::vector<std::string> names = {"grpc"};
  for (const int transport : server.transports()) {
    if (transport == v1::TRANSPORT_SHM) names.emplace_back("shm");
    if (transport == v1::TRANSPORT_UCX) names.emplace_back("ucx");
  }
  return names;
}

// An older server lists none.
std::set<std::string> LayoutsOf(const v1::JobSummary& job) {
  return {job.layouts().begin(), job.layouts().end()};
}

void PrintDisks(const std::vector<Surveyed>& servers) {
  std::vector<Row> rows = {{"DISK OF", "USED", "FREE", "BUDGET", "READ", "WRITTEN", "ERRORS"}};
  for (const Surveyed& server : servers) {
    if (!server.description.has_spill()) continue;
    const v1::Spill& disk = server.description.spill();
    rows.push_back({server.client->address(), FormatBytes(disk.used()), FormatBytes(disk.free()),
                    FormatBytes(disk.budget()), FormatBytes(disk.read()),
                    FormatBytes(disk.written()), std::to_string(disk.errors())});
  }
  if (rows.size() == 1) return;
  fmt::print("\n");
  PrintTable(rows);
}

void PrintServers(const std::vector<Surveyed>& servers) {
  std::vector<Row> rows = {
      {"SERVER", "VERSION", "KERNEL", "THREADS", "USED", "FREE", "BUDGET", "OFFERS"}};
  for (const auto& [client, status, server, listed] : servers) {
    if (!status.ok()) {
      rows.push_back(
          {client->address(), absl::IsUnauthenticated(status) ? "refused" : "no answer"});
      continue;
    }
    const char* mark = server.draining() == v1::DRAINING_NO ? "" : " (draining)";
    rows.push_back({client->address() + mark, Printable(server.version()),
                    Printable(server.instruction_set()), std::to_string(server.threads()),
                    FormatBytes(server.memory_used()), FormatBytes(server.memory_free()),
                    FormatBytes(server.memory_budget()), absl::StrJoin(TransportsOf(server), ",")});
  }
  PrintTable(rows);
  PrintDisks(servers);
}

// How fast each job goes, as far as repeated looks can tell.
class Paces {
 public:
  void Observe(const std::vector<SurveyedJob>& jobs) {
    std::map<uint64_t, int64_t> steps;
    for (const SurveyedJob& job : jobs) steps[job.summary.id()] = job.summary.step();
    std::erase_if(paces_, [&](const auto& entry) { return !steps.contains(entry.first); });
    const Clock::time_point now = Clock::now();
    for (const auto& [id, step] : steps) {
      Pace& pace = paces_.try_emplace(id, Pace{step, now}).first->second;
      if (step == pace.step) continue;
      // The first look came in the middle of a step, and a load can go back.
      const bool timed = pace.changed && step > pace.step;
      pace = {step, now, true, timed ? pace.Age() / static_cast<double>(step - pace.step) : 0};
    }
  }

  // The seconds that a step takes, and those since the last one.
  Row Cells(uint64_t job) const {
    const Pace& pace = paces_.at(job);
    return {pace.seconds_per_step > 0 ? fmt::format("{:.3g} s", pace.seconds_per_step) : "-",
            fmt::format("{}{:.0f} s ago", pace.changed ? "" : "over ", pace.Age())};
  }

 private:
  struct Pace {
    double Age() const { return std::chrono::duration<double>(Clock::now() - since).count(); }

    int64_t step;
    Clock::time_point since;
    bool changed = false;
    double seconds_per_step = 0;
  };

  std::map<uint64_t, Pace> paces_;
};

std::string CellOf(std::optional<int64_t> number) { return number ? std::to_string(*number) : "-"; }

// A reader calls every server, so the first tells who they are and which leases they have lost.
void PrintReaders(const std::vector<SurveyedJob>& jobs) {
  std::vector<Row> publishers = {{"PUBLISHED BY", "STEP", "READERS", "READ", "LEASES LOST"}};
  std::vector<Row> readers = {{"READER", "OF JOB", "STEP", "LAG", "LAST CALL"}};
  for (const SurveyedJob& surveyed : jobs) {
    if (surveyed.shares.empty()) continue;
    const v1::JobSummary& job = surveyed.shares[0].job;
    int64_t bytes = 0;
    for (const Share& share : surveyed.shares) bytes += share.job.reader_bytes();
    if (!PublishedStep(job) && job.readers().empty() && bytes == 0) continue;
    publishers.push_back({Printable(job.name()), CellOf(PublishedStep(job)),
                          std::to_string(job.readers_size()), FormatBytes(bytes),
                          std::to_string(job.leases_lost())});
    const auto first = std::ssize(readers);
    for (const v1::ReaderSummary& reader : job.readers()) {
      readers.push_back(
          {Printable(reader.name().label()), Printable(job.name()), CellOf(StepOf(reader)),
           CellOf(LagOf(job, reader)),
           fmt::format("{:.0f} s ago{}", reader.silent(), reader.reading() ? ", reading" : "")});
    }
    std::sort(readers.begin() + first, readers.end());
  }
  for (const std::vector<Row>& rows : {publishers, readers}) {
    if (rows.size() == 1) continue;
    fmt::print("\n");
    PrintTable(rows);
  }
}

void PrintReplicas(const std::vector<SurveyedJob>& jobs) {
  std::vector<Row> rows = {{"REPLICAS OF", "HEALTH", "WITH ONE COPY", "GIVEN UP ON"}};
  std::string notes;
  for (const SurveyedJob& job : jobs) {
    if (!job.replicated()) continue;
    const Redundancy found = RedundancyOf(job);
    const std::string name = Printable(job.summary.name());
    rows.push_back({name, found.state,
                    found.bytes_known ? FormatBytes(job.summary.unreplicated_bytes()) : "unknown",
                    found.given_up.empty() ? "-" : Printable(absl::StrJoin(found.given_up, ","))});
    for (const std::string& note : found.notes) notes += fmt::format("{}: {}\n", name, note);
  }
  if (rows.size() == 1) return;
  fmt::print("\n");
  PrintTable(rows);
  if (!notes.empty()) fmt::print("\n{}", notes);
}

// One row per job, summed over its servers. `paces` may be null.
void PrintJobs(const Fleet& fleet, const Paces* paces) {
  const auto& [servers, jobs] = fleet;
  const auto answered = [](const Surveyed& server) { return server.status.ok(); };
  if (std::ranges::none_of(servers, answered)) return;
  fmt::print("\n");
  if (jobs.empty()) {
    return fmt::print("no jobs{}\n", std::ranges::all_of(servers, answered)
                                         ? ""
                                         : " on the servers that answered");
  }
  std::vector<Row> rows = {{"JOB", "ID", "STEP", "TENSORS", "PARAMETERS", "MEMORY", "SERVERS",
                            "RANKS ATTACHED", "TRANSPORT", "STATE"}};
  const auto append = [&](const Row& cells) {
    rows.back().insert(rows.back().end(), cells.begin(), cells.end());
  };
  if (paces != nullptr) append({"STEP TIME", "LAST STEP"});
  for (const SurveyedJob& surveyed : jobs) {
    int64_t parameters = 0;
    int64_t memory = 0;
    int64_t spilled = 0;
    std::set<std::string> transport_names;
    std::set<std::string> layouts;
    for (const Share& each : surveyed.shares) {
      const v1::JobSummary& share = each.job;
      parameters += share.parameters();
      memory += share.memory();
      spilled += share.spilled();
      transport_names.insert(share.carriers().begin(), share.carriers().end());
      layouts.merge(LayoutsOf(share));
    }
    const v1::JobSummary& job = surveyed.summary;
    rows.push_back({Printable(job.name()) + (job.keep() ? "" : " (unnamed)") +
                        (job.arriving() ? " (arriving)" : ""),
                    surveyed.id(), std::to_string(job.step()), std::to_string(job.tensors()),
                    std::to_string(parameters),
                    FormatBytes(memory) + (job.early_weights() ? " with early weights" : "") +
                        (spilled > 0 ? " + " + FormatBytes(spilled) + " on disk" : ""),
                    std::to_string(surveyed.shares.size()),
                    fmt::format("{} of {}", job.holders(), job.ranks()),
                    transport_names.empty() ? "-" : Printable(absl::StrJoin(transport_names, ", ")),
                    layouts.empty() ? "-" : Printable(absl::StrJoin(layouts, "; "))});
    if (paces != nullptr) append(paces->Cells(job.id()));
  }
  PrintTable(rows);
  PrintReplicas(jobs);
  PrintReaders(jobs);
}

nlohmann::ordered_json NumberOrNull(std::optional<int64_t> number) {
  return number ? nlohmann::ordered_json(*number) : nullptr;
}

nlohmann::ordered_json ReadersToJson(const v1::JobSummary& job) {
  auto readers = nlohmann::ordered_json::array();
  for (const v1::ReaderSummary& reader : job.readers()) {
    readers.push_back({{"label", reader.name().label()},
                       {"id", fmt::format("{:016x}", reader.name().id())},
                       {"step", NumberOrNull(StepOf(reader))},
                       {"lag", NumberOrNull(LagOf(job, reader))},
                       {"reading", reader.reading()},
                       {"silent_seconds", reader.silent()}});
  }
  return readers;
}

// Of the job as a whole.
nlohmann::ordered_json RedundancyToJson(const SurveyedJob& job) {
  if (!job.replicated()) return nullptr;
  const Redundancy found = RedundancyOf(job);
  auto missing = nlohmann::ordered_json::array();
  for (const SurveyedJob::Missing& member : job.missing) missing.push_back(member.address);
  const std::optional bytes = job.summary.unreplicated_bytes();
  return {{"health", found.state},
          {"unreplicated_bytes", NumberOrNull(found.bytes_known ? bytes : std::nullopt)},
          {"given_up", found.given_up},
          {"missing", missing},
          {"obstacle", job.summary.obstacle()}};
}

nlohmann::ordered_json ToJson(const Surveyed& surveyed, const std::vector<SurveyedJob>& all) {
  if (!surveyed.status.ok()) {
    return {{"address", surveyed.client->address()}, {"error", MessageOf(surveyed.status)}};
  }
  const v1::DescribeReply& server = surveyed.description;
  auto jobs = nlohmann::ordered_json::array();
  for (const v1::JobSummary& job : server.jobs()) {
    const SurveyedJob& whole = *std::ranges::find(
        all, job.id(), [](const SurveyedJob& each) { return each.summary.id(); });
    const auto outdated =
        std::ranges::count(whole.outdated, server.incarnation(), &Share::incarnation);
    jobs.push_back({{"name", job.name()},
                    {"id", whole.id()},
                    {"named", job.keep()},
                    {"step", job.step()},
                    {"tensors", job.tensors()},
                    {"parameters", job.parameters()},
                    {"memory", job.memory()},
                    {"spilled", job.spilled()},
                    {"layouts", LayoutsOf(job)},
                    {"early_weights", job.early_weights()},
                    {"ranks", job.ranks()},
                    {"ranks_attached", job.holders()},
                    {"arriving", job.arriving()},
                    {"published_step", NumberOrNull(PublishedStep(job))},
                    {"readers", ReadersToJson(job)},
                    {"reader_bytes", job.reader_bytes()},
                    {"leases_lost", job.leases_lost()},
                    {"transports", std::vector(job.carriers().begin(), job.carriers().end())},
                    {"replicas", whole.replicated() ? 2 : 1},
                    {"outdated", outdated > 0},
                    {"redundancy", RedundancyToJson(whole)}});
  }
  const v1::Spill& disk = server.spill();
  return {{"address", surveyed.client->address()},
          {"version", server.version()},
          {"isa", server.instruction_set()},
          {"threads", server.threads()},
          {"memory_budget", server.memory_budget()},
          {"memory_used", server.memory_used()},
          {"memory_free", server.memory_free()},
          {"spill_budget", disk.budget()},
          {"spill_used", disk.used()},
          {"spill_free", disk.free()},
          {"spill_read", disk.read()},
          {"spill_written", disk.written()},
          {"spill_errors", disk.errors()},
          {"transports", TransportsOf(server)},
          {"draining", server.draining() != v1::DRAINING_NO},
          {"jobs", jobs}};
}

// A negative `indent` gives one line.
void PrintJson(const Fleet& fleet, int indent) {
  nlohmann::ordered_json report;
  for (const Surveyed& server : fleet.servers) {
    report["servers"].push_back(ToJson(server, fleet.jobs));
  }
  fmt::print("{}\n", report.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace));
}

void PrintScreen(const Fleet& fleet, const Paces& paces) {
  const char* clear = isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n";
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  fmt::print("{}{:%F %T}\n\n", clear, local);
  PrintServers(fleet.servers);
  PrintJobs(fleet, &paces);
  for (const Surveyed& server : fleet.servers) {
    if (!server.status.ok()) fmt::print("\n{}\n", MessageOf(server.status));
  }
}

}  // namespace

absl::Status WatchStatus(const ClientFlags& flags, double interval, bool json) {
  // There is nothing to clean up, and a look at a dead server would delay the end.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { _exit(0); });
  FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector(flags.credentials));
  for (Paces paces;;) {
    const Clock::time_point next = Clock::now() + Seconds(interval);
    FARSTEP_ASSIGN_OR_RETURN(const Fleet fleet, LookAtFleet(flags, connect));
    paces.Observe(fleet.jobs);
    json ? PrintJson(fleet, -1) : PrintScreen(fleet, paces);
    if (std::fflush(stdout) != 0) return absl::OkStatus();  // Its reader has gone.
    std::this_thread::sleep_until(next);
  }
}

absl::Status ShowStatus(const ClientFlags& flags, bool json) {
  FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector(flags.credentials));
  FARSTEP_ASSIGN_OR_RETURN(const Fleet fleet, LookAtFleet(flags, connect));
  if (json) {
    PrintJson(fleet, 2);
  } else {
    PrintServers(fleet.servers);
    PrintJobs(fleet, nullptr);
  }
  std::fflush(stdout);
  return CheckAnswers(fleet.servers, /*tolerated=*/false);
}

}  // namespace farstep::cli
