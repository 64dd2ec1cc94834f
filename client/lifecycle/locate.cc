#include "client/lifecycle/locate.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/lifecycle/migration.h"
#include "common/base/log.h"
#include "common/net/address.h"

namespace farstep::client {
namespace {

using Moves = std::map<uint64_t, v1::Move>;  // By successor.

// What some servers say under the job's name.
struct Traces {
  Traces(const Descriptions& descriptions, const std::string& name) {
    for (const v1::DescribeReply& server : descriptions) {
      bool knows = false;
      for (const v1::JobSummary& job : server.jobs()) {
        if (!job.keep() || job.name() != name) continue;
        knows = true;
        if (job.arriving()) {
          arrivals.emplace(job.id(), job.move());
          continue;
        }
        ++holders[job.id()];
        trained |= job.step() > 0 || job.has_move();
        if (job.has_move()) arrived.emplace(job.id(), job.move());
      }
      for (const v1::Move& move : server.departures()) {
        if (move.name() != name) continue;
        knows = true;
        departures.emplace(move.to().job(), move);
      }
      some_unaware |= !knows;
    }
  }

  bool Whole(const v1::Home& home) const {
    return holders.contains(home.job()) && holders.at(home.job()) == home.servers_size();
  }

  // Where else the job may be, most likely first.
  std::vector<v1::Home> Leads() const {
    std::vector<v1::Home> leads;
    for (const auto& [id, move] : arrivals) leads.push_back(move.from());
    for (const auto& [id, move] : arrived) leads.push_back(move.to());
    if (trained) return leads;
    for (const auto& [id, move] : departures) leads.push_back(move.to());
    return leads;
  }

  std::map<uint64_t, int> holders;  // For each job that owns the name, its servers among these.
  bool trained = false;       // Otherwise they may all come from a dead trainer's late Create.
  bool some_unaware = false;  // Some server has never heard of the job.
  Moves arrivals;
  Moves arrived;
  Moves departures;
};

class Search {
 public:
  explicit Search(const JobOptions& options) : options_(options) {}

  // Also brings the servers up to date with every move that is known to be decided.
  absl::StatusOr<Located> Visit(std::unique_ptr<ServerGroup> server_group) {
    for (std::set<uint64_t> reported;;) {
      FARSTEP_ASSIGN_OR_RETURN(Descriptions descriptions, server_group->Describe());
      const Traces traces(descriptions, options_.name);
      decided_.insert(traces.arrived.begin(), traces.arrived.end());
      decided_.insert(traces.departures.begin(), traces.departures.end());
      seen_arriving_.insert(traces.arrivals.begin(), traces.arrivals.end());
      const auto overdue = std::ranges::find_if(decided_, [&](const auto& entry) {
        return !reported.contains(entry.first) &&
               (traces.arrivals.contains(entry.first) ||
                traces.holders.contains(entry.second.from().job()));
      });
      if (overdue == decided_.end())
        return Located{std::move(server_group), std::move(descriptions)};
      reported.insert(overdue->first);
      server_group->Address(descriptions, 0, 0);
      FARSTEP_RETURN_IF_ERROR(ReportSwitch(*server_group, overdue->second));
      Dismiss(options_, overdue->second);
    }
  }

  // Returns nothing if no lead ends at the job. If the caller is `replacing` servers, the job must
  // be whole there. Otherwise it may be in part, and a server that does not answer is an error: it
  // may only have stalled.
  absl::StatusOr<std::optional<Located>> Follow(const Traces& traces, bool replacing) {
    absl::Status unreachable;
    for (const v1::Home& home : traces.Leads()) {
      // A visit may teach that a move is decided, after which its servers are worth a second one.
      if (!visited_.emplace(home.job(), decided_.size()).second) continue;
      absl::StatusOr<Located> there = Visit(ServerGroupAt(options_, home));
      if (absl::IsCancelled(there.status())) return there.status();
      if (!there.ok()) {
        if (!replacing) {
          unreachable =
              At(fmt::format("job {} has moved, or was moving; it is on {}", Quoted(options_.name),
                             Printable(absl::StrJoin(home.servers(), ","))),
                 there.status());
        }
        continue;
      }
      const Traces next(there->descriptions, options_.name);
      if (next.Whole(home)) return *std::move(there);
      FARSTEP_ASSIGN_OR_RETURN(std::optional<Located> further, Follow(next, replacing));
      if (further) return further;
      if (!replacing && next.holders.contains(home.job()) && !Superseded(home))
        return *std::move(there);
    }
    FARSTEP_RETURN_IF_ERROR(unreachable);
    return std::nullopt;
  }

  std::vector<v1::Move> Undecided() const {
    std::vector<v1::Move> moves;
    for (const auto& [id, move] : seen_arriving_) {
      if (!decided_.contains(id)) moves.push_back(move);
    }
    return moves;
  }

 private:
  bool Superseded(const v1::Home& home) const {
    return std::ranges::any_of(
        decided_, [&](const auto& entry) { return entry.second.from().job() == home.job(); });
  }

  const JobOptions& options_;
  Moves decided_;
  Moves seen_arriving_;
  std::set<std::pair<uint64_t, size_t>> visited_;
};

// Whether the servers are exactly those of one job.
bool AtHome(const Descriptions& descriptions, const Traces& traces) {
  if (!traces.trained || traces.holders.size() != 1) return false;
  const auto [id, holders] = *traces.holders.begin();
  const auto& jobs = descriptions[0].jobs();
  return holders == std::ssize(descriptions) &&
         std::any_of(jobs.begin(), jobs.end(), [&, wanted = id, count = holders](const auto& job) {
           return job.id() == wanted && job.servers_size() == count;
         });
}

// A name may have gained servers since the job began. If the job is whole on some of the servers,
// and the others are listed only through such a name, returns the former. Otherwise nothing.
std::vector<std::string> WithoutNewcomers(const Located& located, const std::string& name) {
  const Traces traces(located.descriptions, name);
  if (!traces.trained || traces.holders.size() != 1) return {};
  const auto [id, holders] = *traces.holders.begin();
  if (holders == located.server_group->size()) return {};
  std::vector<std::string> own;
  for (int server = 0; server < located.server_group->size(); ++server) {
    const std::string& address = located.server_group->client(server).address();
    const auto& jobs = located.descriptions[server].jobs();
    const auto job = std::ranges::find(jobs, id, &v1::JobSummary::id);
    if (job == jobs.end()) {
      if (ParseServer(address).value_or(ServerAddress()).name.empty()) return {};
    } else {
      if (job->servers_size() != holders) return {};
      own.push_back(address);
    }
  }
  return own;
}

}  // namespace

absl::StatusOr<Located> Locate(const JobOptions& options) {
  auto server_group = std::make_unique<ServerGroup>(options, options.servers);
  if (options.resume == Resume::kNo) {
    FARSTEP_ASSIGN_OR_RETURN(Descriptions descriptions, server_group->Describe());
    return Located{std::move(server_group), std::move(descriptions)};
  }
  Search search(options);
  FARSTEP_ASSIGN_OR_RETURN(Located located, search.Visit(std::move(server_group)));
  if (const auto own = WithoutNewcomers(located, options.name); !own.empty()) {
    Log(Severity::kNotice,
        fmt::format("job {} lives on {} of the {} servers; `farstep job move` spreads it over all",
                    Quoted(options.name), own.size(), located.server_group->size()));
    FARSTEP_ASSIGN_OR_RETURN(located, search.Visit(std::make_unique<ServerGroup>(options, own)));
  }
  const Traces traces(located.descriptions, options.name);
  if (!AtHome(located.descriptions, traces) && !traces.Leads().empty()) {
    FARSTEP_ASSIGN_OR_RETURN(
        std::optional<Located> elsewhere,
        search.Follow(traces, /*replacing=*/traces.trained && traces.some_unaware));
    if (!elsewhere) {
      FARSTEP_ASSIGN_OR_RETURN(elsewhere, search.Visit(std::move(located.server_group)));
    }
    located = *std::move(elsewhere);
  }
  located.undecided = search.Undecided();
  return located;
}

}  // namespace farstep::client
