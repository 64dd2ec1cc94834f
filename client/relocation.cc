#include "client/relocation.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/courier.h"
#include "common/log.h"
#include "common/placement.h"
#include "common/random.h"
#include "common/spill.h"

namespace farstep::client {
namespace {

v1::Home HomeOf(const v1::Ticket& ticket) {
  v1::Home home;
  home.set_job(ticket.job());
  *home.mutable_servers() = ticket.servers();
  *home.mutable_incarnations() = ticket.incarnations();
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
  int64_t parameters = 0;
  std::vector<Placed> chunks;
  for (const Catalog::Entry& entry : catalog) {
    parameters += entry.elements;
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const Placed& placed = chunks.emplace_back(
          Placed{ChunkSize(entry.elements, chunk) * StateBytes(DtypeOf(entry.spec)),
                 stayers[entry.spec.placement(chunk)]});
      state += placed.bytes;
      if (placed.place != kNowhere) held[placed.place] += placed.bytes;
    }
  }
  std::vector<Room> rooms;
  for (size_t place = 0; place < servers.size(); ++place) {
    Room& room = rooms.emplace_back(
        RoomOn(servers[place], state, state - kSpilledBytesPerElement * parameters));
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
absl::StatusOr<int64_t> Copy(Seat& seat, Fleet& next, const std::vector<int>& stayers,
                             const v1::TensorList& tensors) {
  // For each pair of servers, as if its chunks lay in a file.
  std::map<std::pair<int, int>, v1::Shard> routes;
  int64_t parameters = 0;
  for (int id = 0; id < seat.catalog.size(); ++id) {
    const Catalog::Entry& entry = seat.catalog[id];
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      const auto from = static_cast<int>(entry.spec.placement(chunk));
      const auto to = static_cast<int>(tensors.tensors(id).placement(chunk));
      if (stayers[from] == to) continue;
      checkpoint::AddChunk(id, entry.elements, chunk, routes[{from, to}]);
      parameters += ChunkSize(entry.elements, chunk);
    }
  }
  const Courier source(*seat.fleet, seat.options.interrupted);
  const Courier sink(next, nullptr);
  std::vector<Courier::Task> tasks;
  for (const auto& [ends, route] : routes) {
    FARSTEP_ASSIGN_OR_RETURN(std::vector<checkpoint::Run> runs, checkpoint::RunsOf(route));
    for (checkpoint::Run& run : runs) {
      tasks.push_back({0, [&, servers = ends, own = std::move(run)](const Batch& batch) {
                         const auto memory = std::make_unique_for_overwrite<std::byte[]>(own.bytes);
                         const std::span bytes(memory.get(), own.bytes);
                         FARSTEP_RETURN_IF_ERROR(source.Read(servers.first, own, 0, bytes, batch));
                         return sink.Write(servers.second, own, bytes, batch);
                       }});
    }
  }
  FARSTEP_RETURN_IF_ERROR(source.RunAll(tasks));
  return parameters;
}

}  // namespace

absl::StatusOr<Successor> BuildSuccessor(Seat& seat, const std::vector<std::string>& servers) {
  if (seat.progress.loading()) return HalfLoaded();
  Successor successor{std::make_unique<Fleet>(seat.options, servers)};
  Fleet& next = *successor.fleet;
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, next.Describe());
  next.Address(descriptions, RandomId(), seat.fleet->ticket().epoch().number());
  v1::Move& move = successor.move;
  move.set_name(seat.options.name);
  *move.mutable_from() = HomeOf(seat.fleet->ticket());
  *move.mutable_to() = HomeOf(next.ticket());
  const std::vector<int> stayers = Stayers(move);
  if (stayers.size() == servers.size() && std::ranges::count(stayers, kNowhere) == 0) {
    return Successor();
  }

  absl::Cleanup abandon = [&] { next.Abandon(); };
  FARSTEP_RETURN_IF_ERROR(next.Create(&move));
  FARSTEP_RETURN_IF_ERROR(next.Hold());
  v1::TensorList tensors = Replace(seat.catalog, move.from().job(), stayers, descriptions);
  const Catalog empty;
  Leader builder(next, empty);
  FARSTEP_RETURN_IF_ERROR(builder.Admit(tensors));
  FARSTEP_ASSIGN_OR_RETURN(const int64_t moved, Copy(seat, next, stayers, tensors));
  v1::Standing& standing = *successor.report.mutable_standing() = seat.standing();
  FARSTEP_RETURN_IF_ERROR(builder.Rewrite(standing.progress(), standing.rank_states()).status());
  std::move(abandon).Cancel();

  standing.set_attempt(1);
  standing.set_version(1);
  standing.mutable_tensors()->Swap(tensors.mutable_tensors());
  *successor.report.mutable_successor() = next.ticket();
  successor.report.set_moved(moved);
  return successor;
}

absl::Status ReportSwitch(Fleet& fleet, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const auto readdress = [&](int, v1::SwitchRequest& own) {
    own.mutable_stamp()->set_job(move.from().job());
    own.mutable_stamp()->clear_epoch();
  };
  return fleet.Broadcast<v1::SwitchReply>(request, fleet.timeout(), readdress).status();
}

absl::Status Switch(Fleet& from, Fleet& to, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const Courier courier(from, from.options().interrupted);
  v1::SwitchReply reply;
  FARSTEP_RETURN_IF_ERROR(courier.RunAll(
      {{0, [&](const Batch& batch) { return courier.Send(0, request, reply, batch); }}}));
  FARSTEP_RETURN_IF_ERROR(ReportSwitch(to, move));
  Dismiss(from.options(), move);
  return absl::OkStatus();
}

void Dismiss(const JobOptions& options, const v1::Move& move) {
  v1::SwitchRequest request;
  *request.mutable_move() = move;
  const absl::Status status = FleetAt(options, move.from())->Tell<v1::SwitchReply>(request);
  if (status.ok() || absl::IsAborted(status)) return;
  LogWarning("a server that the job has left may keep its share until `farstep job rm {:016x}`: {}",
             move.from().job(), MessageOf(status));
}

std::unique_ptr<Fleet> FleetAt(const JobOptions& options, const v1::Home& home) {
  v1::Ticket ticket;
  ticket.set_job(home.job());
  *ticket.mutable_servers() = home.servers();
  *ticket.mutable_incarnations() = home.incarnations();
  return std::make_unique<Fleet>(options, ticket);
}

}  // namespace farstep::client
