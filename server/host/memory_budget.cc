#include "server/host/memory_budget.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <deque>
#include <latch>
#include <limits>
#include <string>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "common/base/bytes.h"
#include "common/base/pinnable.h"

namespace farstep::server {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Each server touches at most one slice on the strength of one look at what is available, and stops
// at the floor, so three that look at the same moment still fit. The floor is below the headroom
// because a limit on address space is spent in full by the mapping, before any page is touched.
constexpr int64_t kSlice = int64_t{32} << 20;
constexpr int64_t kFloor = MemoryBudget::kHeadroom - kSlice;

size_t PageSize() { return sysconf(_SC_PAGESIZE); }

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Saturates, so that an absurd request is refused like any other that is too large.
int64_t Cost(std::span<const int64_t> bytes_per_node, int64_t bookkeeping) {
  constexpr uint64_t kMost = std::numeric_limits<int64_t>::max();
  uint64_t cost = bookkeeping;
  for (const int64_t bytes : bytes_per_node) {
    cost = std::min(cost + RoundUp(bytes, PageSize()), kMost);
  }
  return static_cast<int64_t>(cost);
}

absl::Status MachineIsShort(int64_t needed, int64_t free) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "needs %s, but only %s is free on the machine, within its cgroup and process limits; free "
      "some memory there or add servers",
      FormatExactly(needed), FormatExactly(std::max<int64_t>(free, 0))));
}

// Maps `size` bytes, a whole number of pages. Empty, with errno set, if the kernel refuses. The end
// is not padded to a huge page: the tail stays in small ones and costs only its own size.
std::span<std::byte> Map(size_t size) {
  const size_t alignment = size >= kHugePage ? kHugePage : PageSize();
  const size_t slack = alignment - PageSize();
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return {};
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t head = RoundUp(address, alignment) - address;
  std::byte* start = static_cast<std::byte*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  if (head < slack) munmap(start + size, slack - head);
  // Only advice: a kernel without huge pages refuses it, and the memory still works.
  madvise(start, size, size >= kHugePage ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  // After a DataLoader forks, the next update would otherwise copy all of an embedded server's
  // state.
  madvise(start, size, MADV_DONTFORK);
  return {start, size};
}

size_t HugePages(size_t size) { return RoundUp(size, kHugePage) / kHugePage; }

// Writes to every page of `parts[n]` from node n's threads, one huge page to a task, and waits.
void TouchOnNodes(Workers& workers, const std::vector<std::span<std::byte>>& parts) {
  size_t tasks = 0;
  for (const std::span<std::byte> part : parts) tasks += HugePages(part.size());
  // Shared, because the wait can end while the last task is still inside count_down().
  const auto done = std::make_shared<std::latch>(tasks);
  for (int node = 0; node < std::ssize(parts); ++node) {
    const std::span<std::byte> part = parts[node];
    workers.Run(node, HugePages(part.size()), [part, done, page = PageSize()](size_t i) {
      volatile std::byte* bytes = part.data();
      const size_t end = std::min((i + 1) * kHugePage, part.size());
      for (size_t at = i * kHugePage; at < end; at += page) bytes[at] = std::byte{0};
      done->count_down();
    });
  }
  done->wait();
}

}  // namespace

// Owns a charge that has already been made, and whatever has been mapped against it.
class MemoryBudget::MappedBlock final : public Block {
 public:
  MappedBlock(MemoryBudget& memory, int64_t bytes)
      : memory_(memory), bytes_(bytes), mappings_(memory.workers_.nodes()) {}
  MappedBlock(const MappedBlock&) = delete;
  MappedBlock& operator=(const MappedBlock&) = delete;

  ~MappedBlock() override {
    offers_.clear();
    for (const std::span<std::byte> mapping : mappings_) {
      if (!mapping.empty()) munmap(mapping.data(), mapping.size());
    }
    memory_.Refund(bytes_);
  }

  // False, with errno set, if the kernel refuses.
  bool MapOn(int node, int64_t bytes) {
    if (bytes == 0) return true;
    mappings_[node] = Map(RoundUp(bytes, PageSize()));
    if (mappings_[node].empty()) return false;
    memory_.workers_.Prefer(node, mappings_[node]);
    return true;
  }

  const std::vector<std::span<std::byte>>& mappings() const { return mappings_; }
  std::byte* OnNode(int node) const override { return mappings_[node].data(); }
  int64_t bytes() const override { return bytes_; }

  void OfferForPinning(std::span<const int64_t> bytes_per_node) override {
    for (size_t node = 0; node < mappings_.size(); ++node) {
      offers_.emplace_back(mappings_[node].first(RoundUp(bytes_per_node[node], PageSize())));
    }
  }

  void Shrink(std::span<const int64_t> bytes_per_node) override {
    offers_.clear();
    for (size_t node = 0; node < mappings_.size(); ++node) {
      const auto tail = mappings_[node].subspan(RoundUp(bytes_per_node[node], PageSize()));
      if (!tail.empty()) munmap(tail.data(), tail.size());
      mappings_[node] = mappings_[node].first(mappings_[node].size() - tail.size());
    }
    const int64_t cost = Cost(bytes_per_node, 0);
    memory_.Refund(bytes_.exchange(cost) - cost);
  }

  void Release(std::span<std::byte> part) override {
    const auto address = reinterpret_cast<uintptr_t>(part.data());
    const size_t head = RoundUp(address, PageSize()) - address;
    if (part.size() < head + PageSize()) return;
    part = part.subspan(head, (part.size() - head) / PageSize() * PageSize());
    // Otherwise the kernel would in time fill the hole again, to make huge pages.
    for (const std::span<std::byte> mapping : mappings_) {
      if (part.data() >= mapping.data() && part.data() < mapping.data() + mapping.size()) {
        madvise(mapping.data(), mapping.size(), MADV_NOHUGEPAGE);
      }
    }
    madvise(part.data(), part.size(), MADV_DONTNEED);
    bytes_ -= std::ssize(part);
    memory_.Refund(std::ssize(part));
  }

 private:
  MemoryBudget& memory_;
  std::atomic<int64_t> bytes_;
  std::vector<std::span<std::byte>> mappings_;
  std::deque<Pinnable> offers_;
};

MemoryBudget::MemoryBudget(int64_t budget, Workers& workers, std::function<int64_t()> available)
    : budget_(budget), workers_(workers), available_(std::move(available)) {}

absl::StatusOr<std::unique_ptr<MemoryBudget::Block>> MemoryBudget::Allocate(
    std::span<const int64_t> bytes_per_node, int64_t bookkeeping) {
  if (std::ssize(bytes_per_node) > workers_.nodes() || bookkeeping < 0 ||
      absl::c_any_of(bytes_per_node, [](int64_t bytes) { return bytes < 0; })) {
    return absl::InvalidArgumentError("a block takes one size per NUMA node, and none is negative");
  }
  const int64_t needed = Cost(bytes_per_node, bookkeeping);
  if (absl::Status charged = Charge(needed); !charged.ok()) return charged;
  auto block = std::make_unique<MappedBlock>(*this, needed);

  const int64_t free = std::max<int64_t>(available_() - kHeadroom, 0);
  if (needed > free) return MachineIsShort(needed, free);
  for (int node = 0; node < std::ssize(bytes_per_node); ++node) {
    if (!block->MapOn(node, bytes_per_node[node])) {
      const std::string reason = std::generic_category().message(errno);
      return absl::ResourceExhaustedError(
          absl::StrFormat("needs %s, and the machine reports %s free, but its kernel refused the "
                          "mapping: %s; check "
                          "vm.overcommit_memory and vm.max_map_count",
                          FormatExactly(needed), FormatExactly(free), reason));
    }
  }
  if (absl::Status touched = Touch(*block); !touched.ok()) return touched;
  return block;
}

int64_t MemoryBudget::budget() const { return budget_; }

int64_t MemoryBudget::used() const {
  MutexLock lock(mutex_);
  return used_;
}

int64_t MemoryBudget::Free() const {
  return std::max<int64_t>(std::min(budget_ - used(), available_() - kHeadroom), 0);
}

absl::Status MemoryBudget::Charge(int64_t bytes) {
  MutexLock lock(mutex_);
  if (bytes > budget_ - used_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "needs %s, but only %s of the server's %s budget is free; raise --memory or add servers",
        FormatExactly(bytes), FormatExactly(budget_ - used_), FormatBytes(budget_)));
  }
  used_ += bytes;
  return absl::OkStatus();
}

void MemoryBudget::Refund(int64_t bytes) {
  MutexLock lock(mutex_);
  used_ -= bytes;
}

absl::Status MemoryBudget::Touch(const MappedBlock& block) {
  std::vector<std::span<std::byte>> untouched = block.mappings();
  const size_t share = std::max(kSlice / untouched.size() / kHugePage, size_t{1}) * kHugePage;
  int64_t touched = 0;
  while (absl::c_any_of(untouched, [](std::span<std::byte> rest) { return !rest.empty(); })) {
    MutexLock lock(touching_);
    if (const int64_t available = available_(); available < kFloor) {
      return MachineIsShort(block.bytes(), touched + available - kHeadroom);
    }
    std::vector<std::span<std::byte>> slice;
    for (std::span<std::byte>& rest : untouched) {
      slice.push_back(rest.first(std::min(share, rest.size())));
      rest = rest.subspan(slice.back().size());
      touched += std::ssize(slice.back());
    }
    TouchOnNodes(workers_, slice);
  }
  return absl::OkStatus();
}

int64_t BudgetWithin(int64_t available, std::optional<int64_t> reserve) {
  // Beside the headroom: transport buffers, and page tables, which grow with the state.
  constexpr int64_t kBuffers = int64_t{128} << 20;
  const int64_t kept = reserve.value_or(MemoryBudget::kHeadroom + kBuffers) + available / 100;
  return std::max<int64_t>(available - kept, 0);
}

int64_t DefaultBudget() { return BudgetWithin(AvailableMemory()); }

}  // namespace farstep::server
