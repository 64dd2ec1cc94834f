#ifndef FARSTEP_SERVER_HOST_MEMORY_BUDGET_H_
#define FARSTEP_SERVER_HOST_MEMORY_BUDGET_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/host/host.h"
#include "server/host/workers.h"

namespace farstep::server {

// The server's memory budget. Memory is admitted and touched before it is handed out, so a shortage
// is a refusal now and not an OOM kill later. Thread-safe. Must outlive its blocks.
class MemoryBudget {
 public:
  // Zeroed, resident, page-aligned mappings, one per NUMA node, in huge pages where the system has
  // them. A forked child does not inherit them. Destruction returns them to the budget.
  class Block {
   public:
    virtual ~Block() = default;
    // Null where nothing was asked for.
    virtual std::byte* OnNode(int node) const = 0;
    // What the block takes from the budget.
    virtual int64_t bytes() const = 0;
    // Lets a trainer in this process pin the first `bytes_per_node[n]` on each node, until Shrink.
    virtual void OfferForPinning(std::span<const int64_t> bytes_per_node) = 0;
    // Gives back the bookkeeping's charge, and all but the first `bytes_per_node[n]` on each node.
    virtual void Shrink(std::span<const int64_t> bytes_per_node) = 0;
    // Gives back the whole pages within a part that will never be used again. Rules out Shrink.
    virtual void Release(std::span<std::byte> part) = 0;
  };

  // What an admission leaves free on the machine, for the rest of this process and for others.
  static constexpr int64_t kHeadroom = int64_t{128} << 20;

  // `available` says what the machine has left, which other processes may change at any time.
  MemoryBudget(
      int64_t budget, Workers& workers,
      std::function<int64_t()> available = [] { return AvailableMemory(); });

  // Maps `bytes_per_node[n]` (which may be zero) on each node n, and charges `bookkeeping` more
  // bytes for what the caller keeps on the heap beside them. RESOURCE_EXHAUSTED gives the bytes
  // needed and free, says whether the budget or the machine is short, and changes nothing.
  // Waits for the workers, so call it neither from a task nor under a lock that a task takes.
  absl::StatusOr<std::unique_ptr<Block>> Allocate(std::span<const int64_t> bytes_per_node,
                                                  int64_t bookkeeping);

  int64_t budget() const;
  int64_t used() const;
  // What Allocate would admit now.
  int64_t Free() const;

 private:
  class MappedBlock;

  absl::Status Charge(int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  void Refund(int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes the block resident, unless the machine runs short on the way.
  absl::Status Touch(const MappedBlock& block) ABSL_LOCKS_EXCLUDED(touching_);

  const int64_t budget_;
  Workers& workers_;
  const std::function<int64_t()> available_;

  mutable Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  // Held from a look at `available_` until the slice that it allowed is resident.
  Mutex touching_;
};

// The budget of a server that was given none: what is available, less room for its own buffers.
int64_t BudgetWithin(int64_t available, std::optional<int64_t> reserve = {});
int64_t DefaultBudget();

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_HOST_MEMORY_BUDGET_H_
