#include "client/coordination/chunk_stager.h"

#include <algorithm>
#include <utility>

#include "client/coordination/placing.h"
#include "common/protocol/limits.h"
#include "common/protocol/spill.h"

namespace farstep::client {
namespace {

// The seal waits for the batches that are under way, so they are small. But each becomes a mapping
// of its own, of which a process can have only some tens of thousands.
constexpr int64_t kLeastBatchBytes = 16 << 20;
constexpr int64_t kMostBatches = 4096;

}  // namespace

ChunkStager::ChunkStager(ServerGroup& servers, const Catalog& catalog,
                         std::vector<ReplicaPlanner::Server> members, double effort,
                         TaskQueue& thread)
    : servers_(servers),
      batch_(std::make_shared<Batch>(1, servers.options().interrupted)),
      copier_(StateCopier(servers, [this] { return batch_->failed(); })
                  .WithTimeout(FailoverOf(servers.options()) * 4 / 3)),
      members_(std::move(members)),
      chunks_(ChunksOf(catalog)),
      effort_(effort) {
  for (uint32_t id = 0; std::cmp_less(id, catalog.size()); ++id) {
    const Catalog::Entry& entry = catalog[id];
    slot_bytes_ += LayoutOf(entry.spec).SlotBytes(entry.elements, DtypeOf(entry.spec));
    for (uint32_t chunk = 0; chunk < entry.chunks.size(); ++chunk) ids_.push_back({id, chunk});
  }
  const absl::Status queued =
      thread.Add([this, batch = batch_] { batch->Run([this] { return Stage(); }); });
  if (!queued.ok()) batch_->Fail(queued);
}

absl::Status ChunkStager::Plan() {
  FARSTEP_ASSIGN_OR_RETURN(const auto descriptions,
                           copier_.AskEach<v1::DescribeReply>(v1::DescribeRequest()));
  int64_t bytes = 0;
  for (const ReplicaPlanner::Chunk& chunk : chunks_) bytes += chunk.bytes;
  for (int server = 0; server < copier_.size(); ++server) {
    FARSTEP_RETURN_IF_ERROR(descriptions[server].status());
    members_[server].live = !copier_.client(server).given_up();
    members_[server].room = RoomOn(*descriptions[server], bytes, slot_bytes_).in_all;
  }
  ReplicaPlanner planner(members_, chunks_);
  copies_ = planner.Mend(chunks_);
  const MutexLock lock(mutex_);
  result_.planned_any = !copies_.empty();
  result_.unplaced = planner.unplaced();
  return absl::OkStatus();
}

std::vector<StateCopier::Task> ChunkStager::Tasks() {
  struct Open {
    std::vector<ReplicaPlanner::Copy> copies;
    int64_t bytes = 0;
  };
  std::map<int, int64_t> totals;
  for (const ReplicaPlanner::Copy& copy : copies_) totals[copy.target] += chunks_[copy.chunk].bytes;
  // A batch has its place in the queue from its first chunk, so the urgent ones come first.
  std::vector<std::shared_ptr<Open>> batches;
  std::map<std::pair<int, int>, std::shared_ptr<Open>> open;
  for (const ReplicaPlanner::Copy& copy : copies_) {
    const auto most =
        static_cast<int64_t>(effort_ * static_cast<double>(std::max(
                                           kLeastBatchBytes, totals[copy.target] / kMostBatches)));
    std::shared_ptr<Open>& batch = open[{copy.source, copy.target}];
    if (!batch || batch->bytes >= most || std::ssize(batch->copies) == kMaxPiecesPerFrame) {
      batch = batches.emplace_back(std::make_shared<Open>());
    }
    batch->copies.push_back(copy);
    batch->bytes += chunks_[copy.chunk].bytes;
  }
  // The gradients of all that is staged are copied while the step waits.
  const auto budget = std::chrono::duration_cast<Clock::duration>(effort_ * copier_.timeout() / 3);
  std::vector<StateCopier::Task> tasks;
  std::set<int> begun;
  for (const auto& batch : batches) {
    const int target = batch->copies.front().target;
    const bool first = begun.insert(target).second;
    tasks.push_back({target, [this, batch, first, until = Clock::now() + budget](const Batch& all) {
                       if (first || (!sealed_ && Clock::now() < until)) Fetch(batch->copies, all);
                       return absl::OkStatus();
                     }});
  }
  return tasks;
}

void ChunkStager::Fetch(std::span<const ReplicaPlanner::Copy> copies, const Batch& batch) {
  const int target = copies.front().target;
  v1::FetchRequest request = copier_.FetchFrom(copies.front().source);
  request.set_stage(true);
  for (const ReplicaPlanner::Copy& copy : copies) *request.add_pieces() = PieceOf(ids_[copy.chunk]);
  v1::FetchReply reply;
  const absl::Status status = copier_.Send(target, std::move(request), reply, batch);
  const MutexLock lock(mutex_);
  result_.failure.Update(status);
  if (!status.ok()) return;
  for (const ReplicaPlanner::Copy& copy : copies) staged_[target][ids_[copy.chunk]] = copy.pair;
}

absl::Status ChunkStager::Stage() {
  absl::Status status = Plan();
  if (status.ok()) status = copier_.RunAll(Tasks());
  const MutexLock lock(mutex_);
  result_.failure.Update(status);
  return absl::OkStatus();
}

absl::StatusOr<ChunkStager::Result> ChunkStager::CatchUp(bool publishing) {
  sealed_ = true;
  FARSTEP_RETURN_IF_ERROR(AwaitStaged());
  const MutexLock lock(mutex_);
  if (staged_.empty()) return std::move(result_);
  v1::CatchUpRequest request;
  request.set_publishing(publishing);
  FARSTEP_ASSIGN_OR_RETURN(const auto answers,
                           servers_.AskEach<v1::CatchUpReply>(request, copier_.timeout()));
  for (const auto& [target, chunks] : staged_) {
    result_.failure.Update(answers[target].status());
    if (!answers[target].ok()) continue;
    for (const v1::Piece& piece : answers[target]->pieces()) {
      if (const auto found = chunks.find(ChunkIdOf(piece)); found != chunks.end()) {
        result_.ready.insert(*found);
      }
    }
  }
  return std::move(result_);
}

}  // namespace farstep::client
