// `farstep bench`: times the phases of a step apart, with a job of its own.

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/interrupt.h"
#include "cli/samples.h"
#include "cli/survey.h"
#include "cli/table.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "farstep/job.h"

namespace farstep::cli {
namespace {

constexpr double kPatienceSeconds = 120;

// Of some servers, used together. Times are medians, in seconds.
struct Measurement {
  double BytesPerSecond(double seconds) const { return 2 * ParametersPerSecond(seconds); }
  double ParametersPerSecond(double seconds) const {
    return static_cast<double>(parameters) / seconds;
  }
  // The mean of both directions.
  double LinkRate() const { return BytesPerSecond((push + pull) / 2); }

  std::string label;
  std::string transport_name;
  int64_t parameters = 0;
  double round_trip = 0;
  double push = 0;
  double update = 0;
  double pull = 0;
};

absl::StatusOr<std::string> TransportOfOwnJob(ClientFlags flags,
                                              const std::vector<std::string>& addresses) {
  flags.servers = absl::StrJoin(addresses, ",");
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  std::set<std::string> transport_names;
  for (const Surveyed& server : servers) {
    for (const v1::JobSummary& job : server.description.jobs()) {
      if (job.keep() || !job.name().ends_with(fmt::format(":{}", getpid()))) continue;
      transport_names.insert(job.carriers().begin(), job.carriers().end());
    }
  }
  return Printable(absl::StrJoin(transport_names, ", "));
}

absl::StatusOr<Measurement> Measure(const ClientFlags& client, const BenchFlags& flags,
                                    const std::vector<std::string>& servers,
                                    std::vector<uint16_t>& values) {
  const int64_t size = std::ssize(values);
  FARSTEP_ASSIGN_OR_RETURN(const auto job, Job::Open({.servers = servers,
                                                      .credentials = client.credentials,
                                                      .timeout = kPatienceSeconds,
                                                      .interrupted = InterruptCatcher::Caught,
                                                      .transport = flags.transport,
                                                      .deltas = Deltas::kOff}));
  const auto ids = job->Add({{"bench", {size}, Dtype::kBf16}});
  if (!ids.ok()) return At("the benchmark's job, which --size makes smaller", ids.status());
  const Buffer whole{(*ids)[0], values.data()};
  FARSTEP_RETURN_IF_ERROR(job->AdoptEdits({&whole, 1}).Wait());
  // A pull of one weight from every chunk ends with the last update.
  std::vector<uint16_t> firsts(ChunkCount(size));
  const Buffer each_chunk{whole.tensor, firsts.data(),
                          Region{0, 1, kChunkElements, std::ssize(firsts)}};
  const Buffer one_weight{whole.tensor, firsts.data(), Region{.run = 1}};
  const Update update{whole.tensor};
  const auto pull = [&](const Buffer& buffer) { return job->Pull({&buffer, 1}, false).Wait(); };

  Samples pushes;
  Samples updates;
  Samples pulls;
  Samples trips;
  for (int round = 0; round <= flags.rounds; ++round) {
    if (InterruptCatcher::Caught()) return absl::CancelledError("interrupted");
    FARSTEP_RETURN_IF_ERROR(pushes.Time([&] { return job->Push({&whole, 1}, false).Wait(); }));
    FARSTEP_RETURN_IF_ERROR(updates.Time([&] {
      FARSTEP_RETURN_IF_ERROR(job->Commit({&update, 1}, {}).status());
      return pull(each_chunk);
    }));
    FARSTEP_RETURN_IF_ERROR(pulls.Time([&] { return pull(whole); }));
    for (int i = 0; i < 5; ++i)
      FARSTEP_RETURN_IF_ERROR(trips.Time([&] { return pull(one_weight); }));
  }
  FARSTEP_ASSIGN_OR_RETURN(std::string transport_name, TransportOfOwnJob(client, servers));
  FARSTEP_RETURN_IF_ERROR(job->Close(/*remove=*/true));
  return Measurement{servers.size() == 1 ? servers[0] : "all",
                     std::move(transport_name),
                     size,
                     trips.Median(),
                     pushes.Median(),
                     updates.Median(),
                     pulls.Median()};
}

struct Advice {
  std::string bottleneck;  // "update", "link" or "trainer".
  std::string server;
  std::string text;
};

Advice FindBottleneck(const std::vector<Measurement>& alone, const Measurement& together) {
  if (together.update > std::max(together.push, together.pull)) {
    const Measurement& slowest = *std::ranges::max_element(alone, {}, &Measurement::update);
    return {
        "update", slowest.label,
        fmt::format("the update on {}. Give it more threads or memory bandwidth, or add servers",
                    slowest.label)};
  }
  // Equal shares end when the slowest link has carried its own.
  const Measurement& slowest = *std::ranges::min_element(alone, {}, &Measurement::LinkRate);
  if (together.LinkRate() < 0.8 * slowest.LinkRate() * static_cast<double>(alone.size())) {
    return {"trainer", "",
            "this host's own link or cores, or what else the servers share. More servers will not "
            "help"};
  }
  return {"link", slowest.label,
          fmt::format("the link to {}. {}", slowest.label,
                      slowest.transport_name == "shm"
                          ? "It is shared memory, so its copies are bound by this host's memory"
                          : "Use overlap(), a faster link or transport, or more servers")};
}

nlohmann::ordered_json ToJson(const Measurement& m) {
  return {{"address", m.label},         {"transport", m.transport_name},
          {"parameters", m.parameters}, {"round_trip_seconds", m.round_trip},
          {"push_seconds", m.push},     {"update_seconds", m.update},
          {"pull_seconds", m.pull}};
}

void PrintReport(std::vector<Measurement> measurements, const Measurement& together,
                 const Advice& advice) {
  if (measurements.size() > 1) measurements.push_back(together);
  std::vector<Row> rows = {{"SERVER", "TRANSPORT", "ROUND TRIP", "PUSH", "PULL", "UPDATE"}};
  for (const Measurement& m : measurements) {
    rows.push_back({m.label, m.transport_name, fmt::format("{:.2f} ms", m.round_trip * 1e3),
                    fmt::format("{:.2f} GB/s", m.BytesPerSecond(m.push) / 1e9),
                    fmt::format("{:.2f} GB/s", m.BytesPerSecond(m.pull) / 1e9),
                    fmt::format("{:.0f} M parameters/s", m.ParametersPerSecond(m.update) / 1e6)});
  }
  PrintTable(rows);
  const double scale = 1e9 / static_cast<double>(together.parameters);
  fmt::print(
      "\nFor each billion 16-bit parameters: push {:.2f} s, update {:.2f} s, pull {:.2f} s before "
      "deltas.\nThe bottleneck is {}.\n",
      scale * together.push, scale * together.update, scale * together.pull, advice.text);
}

}  // namespace

absl::Status Bench(const ClientFlags& client, const BenchFlags& flags, bool json) {
  SetLeastSeverity(Severity::kWarning);
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> surveyed, Survey(client));
  std::vector<std::string> servers;
  for (const Surveyed& server : surveyed) {
    FARSTEP_RETURN_IF_ERROR(server.status);
    servers.push_back(server.client->address());
  }
  std::vector<uint16_t> values = RandomBf16(flags.size / 2);
  // So that the job is closed, and its memory freed at once.
  const InterruptCatcher catcher;
  std::vector<Measurement> alone;
  for (const std::string& server : servers) {
    FARSTEP_ASSIGN_OR_RETURN(alone.emplace_back(), Measure(client, flags, {server}, values));
  }
  FARSTEP_ASSIGN_OR_RETURN(
      const Measurement together,
      servers.size() == 1 ? alone[0] : Measure(client, flags, servers, values));
  const Advice advice = FindBottleneck(alone, together);
  if (!json) {
    PrintReport(alone, together, advice);
    return absl::OkStatus();
  }
  nlohmann::ordered_json report;
  for (const Measurement& measurement : alone) report["servers"].push_back(ToJson(measurement));
  report["together"] = ToJson(together);
  report["bottleneck"] = {{"kind", advice.bottleneck}, {"server", advice.server}};
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  return absl::OkStatus();
}

}  // namespace farstep::cli
