#include "client/lifecycle/migration.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <utility>

#include "client/cluster/check_coding.h"
#include "client/cluster/check_rules.h"
#include "client/coordination/publishing.h"
#include "client/transfer/state_copier.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/placement.h"
#include "common/protocol/spill.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {
namespace {

v1::Home HomeOf(const v1::JoinInfo& join_info) {
  v1::Home home;
  home.set_job(join_info.job());
  *home.mutable_servers() = join_info.servers();
  *home.mutable_incarnations() = join_info.incarnations();
  return home;
}

// For each old server, its index among the new ones.
std::vector<int> Stayers(const v1::Move& move) {
  const auto& next = move.to().incarnations();
  std::vector<int> stayers;
  for (const uint64_t incarnation : move.from().incarnations()) {
    const auto found = std::find(next.begin(), next.end(), incarnation);
    stayers.push_back(found == next.end() ? kNowhere : static_cast<int>(found - next.begin()));
  }
  return stayers;
}

v1::TensorList Replace(const Catalog& catalog, uint64_t job, const std::vector<int>& stayers,
                       const Descriptions& servers) {
  std::vector<int64_t> held(servers.size());
  int64_t state = 0;
  int64_t slots = 0;
  std::vector<Placed> chunks;
  for (const Catalog::Entry& entry : catalog) {
    const StateLayout& layout = LayoutOf(entry.spec);
    slots += layout.SlotBytes(entry.elements, DtypeOf(entry.spec));
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const Placed& placed = chunks.emplace_back(
          Placed{layout.HeldBytes(ChunkSize(entry.elements, chunk), DtypeOf(entry.spec)),
                 stayers[entry.spec.placement(chunk)]});
      state += placed.bytes;
      if (placed.place != kNowhere) held[placed.place] += placed.bytes;
    }
  }
  std::vector<Room> rooms;
  for (size_t place = 0; place < servers.size(); ++place) {
    Room& room = rooms.emplace_back(RoomOn(servers[place], state, slots));
    const auto& jobs = servers[place].jobs();
    const auto own = std::ranges::find(jobs, job, &v1::JobSummary::id);
    room.in_memory += std::max<int64_t>(held[place] - (own == jobs.end() ? 0 : own->spilled()), 0);
    room.in_all += held[place];
  }
  Redeal(chunks, Shares(rooms, state), /*level=*/servers.size() > stayers.size());
  v1::TensorList tensors = catalog.specs();
  auto next = chunks.begin();
  for (v1::Tensor& tensor : *tensors.mutable_tensors()) {
    for (uint32_t& server : *tensor.mutable_placement()) server = (next++)->place;
  }
  return tensors;
}

// Returns the number of parameters copied.
absl::StatusOr<int64_t> Copy(RankContext& context, ServerGroup& next,
                             const Descriptions& descriptions, const std::vector<int>& stayers,
                             const v1::TensorList& tensors) {
  // For each pair of servers, as if its chunks lay in a file.
  std::map<std::pair<int, int>, v1::Shard> routes;
  int64_t parameters = 0;
  for (int id = 0; id < context.catalog.size(); ++id) {
    const Catalog::Entry& entry = context.catalog[id];
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const auto from = static_cast<int>(entry.spec.placement(chunk));
      const auto to = static_cast<int>(tensors.tensors(id).placement(chunk));
      if (stayers[from] == to) continue;
      checkpoint::AddChunk(id, LayoutOf(entry.spec), entry.elements, chunk, routes[{from, to}]);
      if (LayoutOf(entry.spec).trained()) parameters += ChunkSize(entry.elements, chunk);
    }
  }
  const StateCopier source(*context.server_group, context.options.interrupted);
  const StateCopier sink(next, nullptr);
  std::vector<std::atomic<bool>> relayed(next.size());
  const auto copy = [&](int from, int to, const checkpoint::Run& run, const Batch& batch) {
    if (descriptions[to].replicates() && !relayed[to]) {
      v1::FetchRequest request = source.FetchFrom(from);
      run.AddPieces(*request.mutable_pieces());
      v1::FetchReply reply;
      absl::Status status = sink.Send(to, std::move(request), reply, batch);
      if (ReasonOf(status) != v1::REASON_NO_PEER) return status;
      if (!relayed[to].exchange(true)) {
        Log(Severity::kNotice, "the move passes through this process: " + MessageOf(status));
      }
    }
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(run.bytes);
    const std::span bytes(memory.get(), run.bytes);
    FARSTEP_RETURN_IF_ERROR(source.Read(from, run, 0, bytes, batch));
    return sink.Write(to, run, bytes, batch);
  };
  // The routes take turns, so that all the old servers send at once.
  std::multimap<size_t, StateCopier::Task> by_turn;
  for (const auto& [ends, route] : routes) {
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Run> runs, checkpoint::RunsOf(route));
    for (size_t turn = 0; turn < runs.size(); ++turn) {
      by_turn.insert(
          {turn, {ends.second, std::bind_front(copy, ends.first, ends.second, runs[turn])}});
    }
  }
  std::vector<StateCopier::Task> tasks;
  tasks.reserve(by_turn.size());
  for (auto& [turn, task] : by_turn) tasks.push_back(std::move(task));
  FARSTEP_RETURN_IF_ERROR(source.RunAll(tasks));
  return parameters;
}

// Creates the job on the successor's servers, copies the state there, and completes the report.
absl::Status Fill(RankContext& context, const std::vector<int>& stayers,
                  const Descriptions& descriptions, Successor& successor) {
  ServerGroup& next = *successor.server_group;
  FARSTEP_RETURN_IF_ERROR(next.Create(&successor.move));
  FARSTEP_RETURN_IF_ERROR(next.Hold());
  v1::TensorList tensors =
      Replace(context.catalog, successor.move.from().job(), stayers, descriptions);
  const Catalog empty;
  Leader builder(next, empty);
  FARSTEP_RETURN_IF_ERROR(builder.Admit(tensors));
  // Under the same id, readers go on with it and get the next one's deltas.
  ServerGroup& before = *context.server_group;
  FARSTEP_ASSIGN_OR_RETURN(
      const Descriptions old_servers,
      before.Broadcast<v1::DescribeReply>(v1::DescribeRequest(), before.timeout()));
  const Offer offer = OfferOf(before, old_servers);
  uint64_t publication = offer.current;
  // An older version cannot come along, and readers must not be left with none.
  if (offer.any && publication == 0) publication = RandomId();
  if (publication != 0 && context.options.publish_every == 0) {
    FARSTEP_RETURN_IF_ERROR(CheckServersPublish(next, descriptions));
    FARSTEP_RETURN_IF_ERROR(AdmitVersions(next));
  }
  FARSTEP_ASSIGN_OR_RETURN(const int64_t moved,
                           Copy(context, next, descriptions, stayers, tensors));
  v1::JobState& job_state = *successor.report.mutable_job_state() = context.job_state();
  FARSTEP_RETURN_IF_ERROR(
      builder.Rewrite(job_state.progress(), job_state.rank_states(), publication).status());

  job_state.set_attempt(1);
  job_state.set_version(1);
  job_state.mutable_tensors()->Swap(tensors.mutable_tensors());
  *successor.report.mutable_successor() = next.join_info();
  successor.report.set_moved(moved);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Successor> BuildSuccessor(RankContext& context,
                                         const std::vector<std::string>& servers) {
  if (context.progress.loading()) return HalfLoaded();
  Successor successor{std::make_unique<ServerGroup>(context.options, servers)};
  ServerGroup& next = *successor.server_group;
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, next.Describe());
  FARSTEP_RETURN_IF_ERROR(CheckRules(context.catalog.specs(), next, descriptions));
  FARSTEP_RETURN_IF_ERROR(CheckServersDecode(next, descriptions));
  if (context.options.publish_every > 0)
    FARSTEP_RETURN_IF_ERROR(CheckServersPublish(next, descriptions));
  next.Address(descriptions, RandomId(), context.server_group->join_info().epoch().number());
  v1::Move& move = successor.move;
  move.set_name(context.options.name);
  *move.mutable_from() = HomeOf(context.server_group->join_info());
  *move.mutable_to() = HomeOf(next.join_info());
  const std::vector<int> stayers = Stayers(move);
  if (stayers.size() == servers.size() && std::ranges::count(stayers, kNowhere) == 0) {
    return Successor();
  }

  if (absl::Status filled = Fill(context, stayers, descriptions, successor); !filled.ok()) {
    next.Abandon();
    return filled;
  }
  return successor;
}

absl::Status ReportSwitch(ServerGroup& server_group, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const auto readdress = [&](int, v1::SwitchRequest& own) {
    own.mutable_stamp()->set_job(move.from().job());
    own.mutable_stamp()->clear_epoch();
  };
  return server_group.Broadcast<v1::SwitchReply>(request, server_group.timeout(), readdress)
      .status();
}

absl::Status Switch(ServerGroup& from, ServerGroup& to, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const StateCopier copier(from, from.options().interrupted);
  v1::SwitchReply reply;
  FARSTEP_RETURN_IF_ERROR(copier.RunAll(
      {{0, [&](const Batch& batch) { return copier.Send(0, request, reply, batch); }}}));
  FARSTEP_RETURN_IF_ERROR(ReportSwitch(to, move));
  Dismiss(from.options(), move);
  return absl::OkStatus();
}

void Dismiss(const JobOptions& options, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const absl::Status status = ServerGroupAt(options, move.from())->Tell<v1::SwitchReply>(request);
  if (status.ok() || absl::IsAborted(status)) return;
  LogWarning("a server that the job has left may keep its share until `farstep job rm {:016x}`: {}",
             move.from().job(), MessageOf(status));
}

std::unique_ptr<ServerGroup> ServerGroupAt(const JobOptions& options, const v1::Home& home) {
  v1::JoinInfo join_info;
  join_info.set_job(home.job());
  *join_info.mutable_servers() = home.servers();
  *join_info.mutable_incarnations() = home.incarnations();
  return std::make_unique<ServerGroup>(options, join_info);
}

}  // namespace farstep::client
