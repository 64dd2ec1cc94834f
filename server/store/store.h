// A job's tensors on one server, and the memory behind them.

#ifndef FARSTEP_SERVER_STORE_STORE_H_
#define FARSTEP_SERVER_STORE_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/unsaved.h"
#include "server/host/memory_budget.h"
#include "server/host/workers.h"
#include "server/spill/tier.h"
#include "server/store/chunk.h"
#include "server/store/published_chunk.h"

namespace farstep::server {

// Where a server keeps state.
struct Storage {
  MemoryBudget& memory;
  Tier* tier;  // Null without a disk.
};

// What readers get of a chunk.
struct PublishedCopies {
  PublishedCopies(const Chunk& chunk, std::shared_ptr<MemoryBudget::Block> block, std::byte* start);

  static int64_t Bytes(const Chunk& chunk);
  PublishedChunk& Of(bool averaged) { return averaged ? *average : weights; }

  std::shared_ptr<MemoryBudget::Block> block;
  std::span<std::byte> memory;
  PublishedChunk weights;
  std::optional<PublishedChunk> average;
};

// A chunk on this server, and who is using it. The job's mutex guards the marks, and the first
// three guard `data`: it may be touched without the mutex by whoever holds one.
struct StoredChunk {
  bool Readable() const { return !writing && !updating; }
  bool Idle() const { return Readable() && readers == 0; }
  // For its state to be written.
  bool Editable() const { return Idle() && !frozen; }
  // For the snapshot to be read.
  bool Steady() const { return !writing && (!updating || deferred); }
  // Nothing is under way, and nothing is left to do.
  bool AtRest() const { return Idle() && !unwritten; }
  bool Spilled() const { return page != nullptr && page->spilled; }

  Chunk data;
  uint32_t index;  // Within the tensor.
  int node;
  std::shared_ptr<MemoryBudget::Block> block;  // In which `data` lies.
  std::shared_ptr<Page> page;                  // Its state, unless that lies there too.
  std::shared_ptr<MemoryBudget::Block> extension;
  // Null unless the job publishes. The job's mutex guards it, but not while a version has it.
  std::unique_ptr<PublishedCopies> published;
  std::shared_ptr<void> release;  // See ReleaseWhenUnused.
  bool backup = false;            // At the last commit, its weights were another server's to send.
  int readers = 0;
  bool writing = false;
  bool updating = false;  // From the commit until the update has run.
  bool frozen = false;
  // A pull since the last update has asked for deltas. It is the update's while that runs.
  bool code = false;
  kernels::BlockKinds kinds = kernels::BlockKinds::kSmallest;  // What all such pulls can apply.
  uint64_t pulled_whole = 0;  // The last content version of which a pull could use no delta.
  std::optional<UpdateStep> deferred;  // The update that waits for the thaw.

  // The rest are for early weights.
  // The update whose weights are out, and whose state is not. No other mark gives a right to the
  // state meanwhile.
  std::optional<UpdateStep> unwritten;
  // The likely update for the gradient in the slot, until a worker takes it up. Afterwards it is
  // `prepared`, and the spare slot has its weights. A push or a commit clears both.
  std::optional<UpdateStep> expected;
  std::optional<UpdateStep> prepared;
  bool claimed = false;  // A worker has the spare slot, and writes the state if that is due.
  bool hurried = false;  // A call waits for that, and a task has been queued for it.
};

// A tensor's chunks never change. When one comes or goes, another StoredTensor takes its place, and
// shares the rest.
struct StoredTensor {
  // Null if that chunk is not on this server.
  StoredChunk* Find(uint32_t index) const;

  v1::Tensor spec;
  size_t id = 0;
  int64_t elements = 0;
  uint64_t rounding_key = 0;
  std::vector<std::shared_ptr<StoredChunk>> chunks;  // By index.
  // Shared with the tensors that were admitted at the same time.
  std::shared_ptr<MemoryBudget::Block> memory;
};

// Whether some of its chunks lack the memory to be published.
bool NeedsCopies(const StoredTensor& tensor);

// Shared, since a tensor may be dropped while a frame or an update is using it.
using Tensors = std::vector<std::shared_ptr<StoredTensor>>;

// Checks the request's tensors, on their own and against `kept`, the job's other tensors. Then
// admits the memory of their chunks on `server`, one of `servers`, and spreads it over the nodes.
// On each node the slots come first, so that a GPU can pin them without the state.
// A chunk that `lent` has too shares that one's memory, and is marked as being written.
absl::StatusOr<Tensors> AdmitTensors(const v1::RegisterRequest& request, const Tensors& kept,
                                     const Tensors& lent, uint32_t server, int servers,
                                     Storage storage, const Workers& workers);

// Tensors like `tensors`, by id, with new chunks for just these pieces. Those without one are null.
absl::StatusOr<Tensors> AdmitPieces(const google::protobuf::RepeatedPtrField<v1::Piece>& pieces,
                                    const Tensors& tensors, Storage storage,
                                    const Workers& workers);

// For a chunk that leaves its tensor. Its blocks take its memory back once nobody has it any more.
void ReleaseWhenUnused(StoredChunk& chunk);

// Moves the chunks to the front of their blocks, and gives back the rest of those. Nothing else in
// these blocks may still be in use.
void Compact(std::vector<StoredChunk*> chunks, int nodes);

bool AnyChunk(const Tensors& tensors, bool (*test)(const StoredChunk&));

// Admits the memory in which the tensors' chunks sum gradients, where they lack it. `Extend` then
// hands it to them, and needs the job's mutex, with none of them writing.
absl::StatusOr<std::shared_ptr<MemoryBudget::Block>> AdmitExtensions(const Tensors& tensors,
                                                                     Storage storage, int nodes);
void Extend(const Tensors& tensors, const std::shared_ptr<MemoryBudget::Block>& block, int nodes);

// The same for published versions.
absl::StatusOr<std::shared_ptr<MemoryBudget::Block>> AdmitPublished(const Tensors& tensors,
                                                                    Storage storage, int nodes);
void AddPublished(const Tensors& tensors, const std::shared_ptr<MemoryBudget::Block>& block,
                  int nodes);

// What the tensors take from the budgets.
struct Footprint {
  int64_t memory = 0;
  int64_t disk = 0;
};
Footprint FootprintOf(const Tensors& tensors);

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_STORE_H_
