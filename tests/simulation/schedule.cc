#include "tests/simulation/schedule.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <list>
#include <optional>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "checkpoint/series.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/replicas.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/training.h"

namespace farstep::simulation {
namespace {

constexpr std::chrono::milliseconds kGlance{250};
constexpr std::chrono::minutes kLongestSchedule{20};

// Those from kTrainersKilled on end the trainers.
enum Fault : uint8_t {
  kServerKilled,
  kHostKilled,
  kServerHung,
  kCutFromOneRank,
  kCutFromOneServer,
  kCutFromAllServers,
  kServerDrained,
  kTrainersKilled,
  kServerAndTrainersKilled,
  kRivalBesideOneServer,
  kRivalBesideTheOthers,
  kFaults,
};
constexpr std::array<const char*, kFaults> kFaultNames = {
    "server killed",
    "host killed",
    "server hung",
    "server cut off from one rank",
    "two servers cut apart",
    "server cut off from all others",
    "server drained",
    "trainers killed",
    "server and trainers killed",
    "partition with a rival beside one server",
    "partition with a rival beside the others"};

bool OneIn(uint64_t chances) { return Random(chances) == 0; }
int Below(int bound) { return static_cast<int>(Random(bound)); }

JobOptions BasicOptions(int servers) {
  JobOptions options{.name = "run", .resume = Resume::kIfPresent, .timeout = 60};
  for (int server = 0; server < servers; ++server) {
    options.servers.push_back(Network::AddressOf(server));
  }
  return options;
}

const History& Undisturbed(int ranks, bool edits) {
  static auto* const kHistories = new std::map<std::pair<int, bool>, History>();
  const auto [entry, added] = kHistories->try_emplace({ranks, edits});
  if (!added) return entry->second;
  Network network({"host"}, /*mishaps_one_in=*/0);
  const Trainers trainers(network, 0, {ranks, edits}, BasicOptions(1), entry->second);
  while (!trainers.ended()) std::this_thread::sleep_for(kGlance);
  entry->second.failure.Update(trainers.status());
  return entry->second;
}

std::vector<std::string> ChooseHosts(int servers) {
  const int hosts = servers > 3 && OneIn(2) ? 2 : servers;
  std::vector<std::string> names;
  names.reserve(servers);
  // Neighbours share a host, so the first two may fail together.
  for (int server = 0; server < servers; ++server) {
    names.push_back(fmt::format("host {}", server * hosts / servers));
  }
  return names;
}

class Schedule {
 public:
  Schedule(const std::string& folder, Counts& counts, Planted planted)
      : counts_(counts), planted_(planted) {
    options_.replicas = 2;
    if (network_.size() > listed_) options_.spares = {Network::AddressOf(listed_)};
    if (OneIn(2)) options_.checkpoints.folder = folder;
    options_.confirm_lone_copy = planted == Planted::kLoneCopyTrusted;
    // A trainer's death during an edit or a load costs the steps since the last checkpoint.
    script_ = {.ranks = 1 + Below(3),
               .edits = !trainers_may_die_ && OneIn(2),
               .early_weights = OneIn(3),
               .publishes = OneIn(3),
               .save_to = !trainers_may_die_ && OneIn(3) ? folder + "/saved" : ""};
    for (int server = Below(network_.size() - 1); moves_ && server < network_.size(); ++server) {
      script_.move_to.push_back(Network::AddressOf(server));
    }
  }

  absl::Status Run() {
    const History& expected = Undisturbed(script_.ranks, script_.edits);
    FARSTEP_RETURN_IF_ERROR(expected.failure);
    const auto reader = std::make_shared<Process>();
    std::thread reading([&] {
      if (script_.publishes)
        counts_["versions read"] += ReadVersions(network_, reader, expected, history_);
    });
    std::thread faults([this] { CauseFaults(); });
    Supervise();
    over_ = reader->dead = true;
    faults.join();
    reading.join();
    network_.on_message = nullptr;
    launches_.clear();
    CountViews();
    history_.Check(history_.state == expected.state && history_.weights == ExpectedOf(expected),
                   "the result differs from that of a run without faults");
    return At(story_, history_.failure);
  }

 private:
  // For the steps whose weights a rank has lived to pull.
  std::map<int64_t, std::string> ExpectedOf(const History& expected) const {
    auto weights = expected.weights;
    std::erase_if(weights,
                  [&](const auto& entry) { return !history_.weights.contains(entry.first); });
    return weights;
  }

  void Note(const std::string& event, const std::string& detail = "") {
    ++counts_[event];
    story_ += fmt::format("; {}{} after step {}", event, detail, history_.trainers.size());
    LogWarning("-- {}{}", event, detail);
  }

  void ForgetAllViewsButTheFirst() const {
    const std::string series = checkpoint::SeriesOf(options_.checkpoints.folder, options_.name);
    std::error_code missing;
    for (const auto& file : std::filesystem::directory_iterator(series + "/.views", missing)) {
      if (!file.path().string().ends_with("-000000.json")) std::filesystem::remove(file);
    }
  }

  void Launch(bool confirm = false) {
    if (planted_ == Planted::kRecordLost && !options_.checkpoints.folder.empty())
      ForgetAllViewsButTheFirst();
    JobOptions options = options_;
    options.confirm_lone_copy |= confirm;
    launches_.emplace_back(network_, launched_++, script_, options, history_);
  }

  void Supervise() {
    const Clock::time_point end = Clock::now() + kLongestSchedule;
    for (Launch(); history_.failure.ok(); std::this_thread::sleep_for(kGlance)) {
      history_.Check(Clock::now() < end, "no trainer has finished: " + MessageOf(last_error_));
      for (auto launch = launches_.begin(); launch != launches_.end();) {
        if (!launch->ended()) {
          ++launch;
          continue;
        }
        if (launch->status().ok()) return;
        last_error_ = launch->status();
        LogWarning("-- the trainers have ended: {}", MessageOf(last_error_));
        history_.Check(trainers_disturbed_ && !absl::IsDataLoss(last_error_),
                       "the trainers have failed: " + MessageOf(last_error_));
        launch = launches_.erase(launch);
      }
      if (!launches_.empty()) continue;
      // As a user would, who knows that the server with the other copy has died.
      const bool confirm =
          server_died_ && MessageOf(last_error_).find("job confirm") != std::string::npos;
      if (confirm) Note("lone copy confirmed");
      history_.Check(!confirm || options_.checkpoints.folder.empty(), "the folder was no proof");
      Launch(confirm);
    }
  }

  // As the server with the newest view has it.
  std::optional<v1::JobSummary> NewestShare() const {
    std::optional<v1::JobSummary> newest;
    for (int server = 0; server < network_.size(); ++server) {
      const v1::DescribeReply description = network_.Describe(server);
      for (const v1::JobSummary& job : description.jobs()) {
        if (job.has_view() && (!newest || IsNewer(job.view(), newest->view()))) newest = job;
      }
    }
    return newest;
  }

  bool HasTwoCopies() const {
    const std::optional<v1::JobSummary> job = NewestShare();
    if (!job || job->unreplicated_bytes() > 0) return false;
    return std::ranges::all_of(job->view().members(), [&](const v1::Member& member) {
      return member.given_up() ||
             network_.Describe(std::stoi(member.address())).incarnation() == member.incarnation();
    });
  }

  bool CopiesAreOnTwoHosts() const {
    const std::optional<v1::JobSummary> job = NewestShare();
    return job && !job->pairs().empty() && !moves_ &&
           std::ranges::all_of(PairsOf(*job), [&](Pair pair) {
             return job->view().members(pair.primary).host() !=
                    job->view().members(pair.backup).host();
           });
  }

  void CountViews() {
    const std::optional<v1::JobSummary> job = NewestShare();
    if (!job) return;
    counts_["servers given up on"] += std::ranges::count(LiveIn(job->view()), false);
    counts_["servers joined"] += job->view().members_size() - listed_;
  }

  void Pause(Clock::duration duration) const {
    for (const Clock::time_point end = Clock::now() + duration; !over_ && Clock::now() < end;) {
      std::this_thread::sleep_until(std::min(end, Clock::now() + 4 * kGlance));
    }
  }

  void KillTrainers() {
    trainers_disturbed_ = true;
    for (Trainers& launch : launches_) launch.Kill();
  }

  void Strike(Fault fault, int victim) {
    Note(kFaultNames.at(fault), fmt::format(" ({})", victim));
    const int other = (victim + 1 + Below(network_.size() - 1)) % network_.size();
    const auto between = [victim](const Process& caller, int server, auto matches) {
      return (server == victim && caller.server >= 0 && matches(caller.server)) ||
             (caller.server == victim && matches(server));
    };
    switch (fault) {
      case kHostKilled:
        for (int server = 0; server < network_.size(); ++server) {
          if (network_.host(server) == network_.host(victim)) network_.Kill(server);
        }
        break;
      case kServerKilled:
      case kServerAndTrainersKilled:
        server_died_ = true;
        network_.Kill(victim);
        if (fault == kServerAndTrainersKilled && OneIn(2)) KillTrainers();
        break;
      case kServerHung:
        network_.cut = [victim](const Process& caller, int server) {
          return server == victim || caller.server == victim;
        };
        break;
      case kCutFromOneRank:
        network_.cut = [victim, rank = Below(script_.ranks)](const Process& caller, int server) {
          return server == victim && caller.rank == rank;
        };
        break;
      case kCutFromOneServer:
      case kCutFromAllServers:
        network_.cut = [=](const Process& caller, int server) {
          return between(caller, server,
                         [&](int peer) { return fault == kCutFromAllServers || peer == other; });
        };
        break;
      case kServerDrained: {
        v1::DrainRequest request;
        request.set_draining(v1::DRAINING_DEGRADE);
        v1::DrainReply reply;
        network_.Tell(victim, {.request = request, .reply = reply}).IgnoreError();
        break;
      }
      case kTrainersKilled:
        KillTrainers();
        break;
      default:
        // Readers stay beside the one server.
        network_.cut = [victim, fault, rival = launched_](const Process& caller, int server) {
          const bool beside_victim =
              caller.trainer < 0 ? caller.server == victim || caller.server < 0
                                 : (caller.trainer >= rival) == (fault == kRivalBesideOneServer);
          return beside_victim != (server == victim);
        };
    }
  }

  // What follows the strike, until all is mended.
  void SeeThrough(Fault fault, int victim) {
    if (fault == kServerAndTrainersKilled && OneIn(2)) {
      Pause(UpTo(4));
      KillTrainers();
    } else if (fault == kRivalBesideOneServer || fault == kRivalBesideTheOthers) {
      Pause(UpTo(6));
      trainers_disturbed_ = true;
      if (!over_) Launch();
    } else if (fault == kServerDrained) {
      while (!over_ && network_.Describe(victim).jobs_size() > 0) Pause(kGlance);
      if (!over_) ++counts_["drains completed"];
      // It may have been chosen to join just before it was drained.
      if (!over_) network_.Kill(victim);
      server_died_ = true;
    }
    Pause(UpTo(OneIn(3) ? 2 : 20));
    network_.cut = nullptr;
    for (int server = 0; server < network_.size(); ++server) {
      if (!network_.IsUp(server)) network_.Start(server);
    }
  }

  void CauseFaults() {
    for (bool first = true; !over_; first = false) {
      const size_t steps = history_.trainers.size();
      while (!over_ && !(HasTwoCopies() && (first || history_.trainers.size() > steps))) {
        Pause(first ? UpTo(0.01) : kGlance);
      }
      auto fault = static_cast<Fault>(Random(trainers_may_die_ ? kFaults : kTrainersKilled));
      if (fault == kHostKilled && !CopiesAreOnTwoHosts()) fault = kServerKilled;
      const int victim = Below(network_.size());
      bool struck = false;
      network_.on_message = [&, left = Below(100 * script_.ranks)]() mutable {
        if (left-- != 0) return;
        struck = true;
        Strike(fault, victim);
      };
      while (!over_ && !struck) Pause(kGlance);
      network_.on_message = nullptr;
      if (!struck) return;
      SeeThrough(fault, victim);
      // What was said of the last fault may yet cost a server.
      Pause(std::chrono::seconds(2));
    }
  }

  Counts& counts_;
  const Planted planted_;
  const int listed_ = 2 + Below(3);
  const bool trainers_may_die_ = OneIn(2);
  const bool moves_ = OneIn(4);
  History history_;
  Network network_{ChooseHosts(listed_ + Below(2)), std::array{0, 40, 12}.at(Random(3))};
  JobOptions options_ = BasicOptions(listed_);
  Script script_;
  std::list<Trainers> launches_;
  int launched_ = 0;
  bool trainers_disturbed_ = false;
  bool server_died_ = false;
  bool over_ = false;
  absl::Status last_error_;
  std::string story_ = fmt::format("{} of {} servers", listed_, network_.size());
};

}  // namespace

absl::Status RunSchedule(uint64_t seed, Counts& counts, Planted planted) {
  // Before the seed is set, so that a schedule is the same whichever have run before it.
  for (int ranks = 1; ranks <= 3; ++ranks) {
    for (const bool edits : {false, true}) Undisturbed(ranks, edits);
  }
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / fmt::format("farstep-simulation-{}", getpid());
  const absl::Cleanup tidy = [&] { std::filesystem::remove_all(folder); };
  Reseed(seed);
  return At(fmt::format("seed {}", seed), Schedule(folder, counts, planted).Run());
}

}  // namespace farstep::simulation
