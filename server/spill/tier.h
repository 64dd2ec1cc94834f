#ifndef FARSTEP_SERVER_SPILL_TIER_H_
#define FARSTEP_SERVER_SPILL_TIER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/spill.h"
#include "server/host/memory_budget.h"
#include "server/spill/buffer_pool.h"

namespace farstep::server {

using Pages = std::vector<std::shared_ptr<Page>>;

// Decides which pages of all the server's jobs are in memory: as many as fit beside what cannot
// leave it. Thread-safe. Its methods wait for workers and the disk. Must outlive its pages.
class Tier {
 public:
  // Charges the pool to `memory`. The references outlive the tier.
  static absl::StatusOr<std::unique_ptr<Tier>> Start(Disk& disk, MemoryBudget& memory, int nodes);

  // Admits a block, as MemoryBudget::Allocate does, and spills older pages if it needs their room.
  // Then gives each of the new `pages` a place, with zeros in it. RESOURCE_EXHAUSTED gives the
  // bytes needed and free, and changes nothing.
  absl::StatusOr<std::unique_ptr<MemoryBudget::Block>> Admit(
      std::span<const int64_t> bytes_per_node, int64_t bookkeeping, const Pages& pages);
  // Whether so much could be in memory, once every page had left it.
  absl::Status CheckFixed(std::span<const int64_t> bytes_per_node, int64_t bookkeeping);

  // Must precede pages of this size. If it needs larger buffers, it admits them as Admit would.
  absl::Status FitBuffersTo(int64_t page_bytes);

  // Gives back the room of dead pages, and brings a few spilled ones into memory that is free.
  void Tidy();

  BufferPool& pool() { return pool_; }
  v1::Spill Describe() const;

 private:
  Tier(Disk& disk, MemoryBudget& memory, int nodes, std::unique_ptr<MemoryBudget::Block> block,
       std::vector<std::byte*> buffers);

  // The memory that may be filled.
  int64_t Room() const;
  int64_t Movable() const;
  // Room and Movable add up only while nothing else is being admitted.
  absl::Status CheckRoomFor(int64_t fixed) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(placing_);
  std::vector<std::shared_ptr<Shelf>> Shelves() const;
  // One for each node that the pages are on, otherwise null.
  absl::StatusOr<std::vector<std::shared_ptr<Shelf>>> NewShelves(const Pages& pages);
  // Closes the gaps that dead and spilled pages have left, and gives back the ends.
  void Compact() ABSL_EXCLUSIVE_LOCKS_REQUIRED(placing_);
  // Pages in memory that come to at least `bytes`, if there are so many.
  Pages Victims(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(placing_);
  absl::Status Evict(const Pages& victims, Disk::Extent& space)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(placing_);
  void Promote() ABSL_EXCLUSIVE_LOCKS_REQUIRED(placing_);

  Disk& disk_;
  MemoryBudget& memory_;
  const int nodes_;
  Mutex fitting_ ABSL_ACQUIRED_BEFORE(placing_);
  std::unique_ptr<MemoryBudget::Block> buffers_ ABSL_GUARDED_BY(fitting_);
  int64_t buffer_bytes_ ABSL_GUARDED_BY(fitting_) = kSpillBufferBytes;
  BufferPool pool_;

  // Held while pages change places, which also takes holding them. It guards shelves' contents.
  Mutex placing_ ABSL_ACQUIRED_BEFORE(mutex_);
  // The last is the first to come back.
  std::vector<std::weak_ptr<Page>> spilled_ ABSL_GUARDED_BY(placing_);
  mutable Mutex mutex_;
  std::vector<std::weak_ptr<Shelf>> shelves_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SPILL_TIER_H_
