#include "server/spill/tier.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "checkpoint/shard.h"
#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::server {

// Pages side by side in one node's memory, which they own together. They leave it from the end,
// since holes would break up huge pages.
struct Shelf {
  std::byte* start() const { return block->OnNode(node); }

  std::unique_ptr<MemoryBudget::Block> block;
  int node = 0;
  std::vector<std::weak_ptr<Page>> pages;
  int64_t filled = 0;
};

namespace {

// What one Tidy brings into memory, so that it holds up nothing for long.
constexpr int64_t kMostPromoted = int64_t{256} << 20;

// What is left free where the machine, and not the budget, is the limit, since that one wavers.
constexpr int64_t kMargin = int64_t{32} << 20;

int64_t BytesOf(const Pages& pages) {
  int64_t bytes = 0;
  for (const auto& page : pages) bytes += page->bytes;
  return bytes;
}

int64_t Cost(std::span<const int64_t> bytes_per_node, int64_t bookkeeping) {
  for (const int64_t bytes : bytes_per_node) bookkeeping += Disk::Align(bytes);
  return bookkeeping;
}

// An order of which every beginning is spread evenly over the model, so that the disk has work
// during any one layer, however many pages stay in memory. Multiples of the golden ratio are so.
std::vector<size_t> Scattered(size_t count) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [](uint64_t i) { return (i + 1) * 0x9e3779b97f4a7c15; });
  return order;
}

// Returns the page's new home.
std::byte* Shelve(const std::shared_ptr<Page>& page, const std::shared_ptr<Shelf>& shelf) {
  shelf->pages.push_back(page);
  page->shelf = shelf;
  page->home = shelf->start() + std::exchange(shelf->filled, shelf->filled + page->bytes);
  return page->home;
}

// A pool's buffers, which take turns on the nodes.
struct PoolLayout {
  PoolLayout(const MemoryBudget& memory, int64_t buffer_bytes, int nodes)
      : buffer_bytes(buffer_bytes),
        count(SpillPoolBytes(memory.budget(), buffer_bytes) / buffer_bytes),
        bytes_per_node(nodes) {
    for (int64_t i = 0; i < count; ++i) bytes_per_node[i % nodes] += buffer_bytes;
  }

  std::vector<std::byte*> In(const MemoryBudget::Block& block) const {
    const int64_t nodes = std::ssize(bytes_per_node);
    std::vector<std::byte*> buffers(count);
    for (int64_t i = 0; i < count; ++i) {
      buffers[i] = block.OnNode(static_cast<int>(i % nodes)) + i / nodes * buffer_bytes;
    }
    return buffers;
  }

  int64_t buffer_bytes;
  int64_t count;
  std::vector<int64_t> bytes_per_node;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> Tier::Start(Disk& disk, MemoryBudget& memory, int nodes) {
  static_assert(kMostSpillBuffers + 1 <= IoUring::kDepth, "an eviction needs no buffer");
  const PoolLayout layout(memory, kSpillBufferBytes, nodes);
  auto block = memory.Allocate(layout.bytes_per_node, 0);
  FARSTEP_RETURN_IF_ERROR(At("the pool of buffers for spilling", block.status()));
  std::vector<std::byte*> buffers = layout.In(**block);
  LogInfo("spill: up to {} in {}, through {} of buffers", FormatBytes(disk.Describe().budget()),
          Quoted(disk.name()), FormatBytes((*block)->bytes()));
  return std::unique_ptr<Tier>(
      new Tier(disk, memory, nodes, *std::move(block), std::move(buffers)));
}

Tier::Tier(Disk& disk, MemoryBudget& memory, int nodes, std::unique_ptr<MemoryBudget::Block> block,
           std::vector<std::byte*> buffers)
    : disk_(disk),
      memory_(memory),
      nodes_(nodes),
      buffers_(std::move(block)),
      pool_(disk, std::move(buffers)) {}

absl::Status Tier::FitBuffersTo(int64_t page_bytes) {
  const MutexLock fitting(fitting_);
  if (page_bytes <= buffer_bytes_) return absl::OkStatus();
  const PoolLayout layout(memory_, kMaxChunkBytes, nodes_);
  auto block = Admit(layout.bytes_per_node, 0, {});
  FARSTEP_RETURN_IF_ERROR(At("the larger buffers that spilling this state takes", block.status()));
  pool_.ReplaceBuffers(layout.In(**block));
  buffers_ = *std::move(block);
  buffer_bytes_ = kMaxChunkBytes;
  return absl::OkStatus();
}

int64_t Tier::Room() const {
  const int64_t unused = memory_.budget() - memory_.used();
  const int64_t free = memory_.Free();
  return free >= unused ? free : free - kMargin;
}

std::vector<std::shared_ptr<Shelf>> Tier::Shelves() const {
  std::vector<std::shared_ptr<Shelf>> shelves;
  const MutexLock lock(mutex_);
  for (const std::weak_ptr<Shelf>& shelf : shelves_) {
    if (auto living = shelf.lock()) shelves.push_back(std::move(living));
  }
  return shelves;
}

int64_t Tier::Movable() const {
  int64_t bytes = 0;
  for (const auto& shelf : Shelves()) bytes += shelf->block->bytes();
  return bytes;
}

v1::Spill Tier::Describe() const {
  v1::Spill spill = disk_.Describe();
  spill.set_movable(Movable());
  return spill;
}

absl::StatusOr<std::vector<std::shared_ptr<Shelf>>> Tier::NewShelves(const Pages& pages) {
  std::vector<std::shared_ptr<Shelf>> shelves(nodes_);
  for (int node = 0; node < nodes_; ++node) {
    std::vector<int64_t> bytes(nodes_);
    for (const auto& page : pages) bytes[node] += page->node == node ? page->bytes : 0;
    if (bytes[node] == 0) continue;
    FARSTEP_ASSIGN_OR_RETURN(auto block, memory_.Allocate(bytes, 0));
    shelves[node] = std::make_shared<Shelf>(Shelf{std::move(block), node});
    const MutexLock lock(mutex_);
    std::erase_if(shelves_, [](const auto& shelf) { return shelf.expired(); });
    shelves_.push_back(shelves[node]);
  }
  return shelves;
}

void Tier::Compact() {
  for (const std::shared_ptr<Shelf>& shelf : Shelves()) {
    // Each page on it is an owner, and so is this loop.
    if (shelf.use_count() - 1 == std::ssize(shelf->pages) &&
        shelf->filled == shelf->block->bytes()) {
      continue;
    }
    shelf->filled = 0;
    for (const std::weak_ptr<Page>& listed : std::exchange(shelf->pages, {})) {
      const std::shared_ptr<Page> page = listed.lock();
      if (page == nullptr || page->shelf != shelf) continue;
      if (page->home == shelf->start() + shelf->filled) {
        shelf->pages.push_back(page);
        shelf->filled += page->bytes;
        continue;
      }
      // Only spilled pages fail.
      pool_
          .Use(page, Access::kRead,
               [&](std::byte* contents) {
                 std::memmove(Shelve(page, shelf), contents, page->bytes);
               })
          .IgnoreError();
    }
    std::vector<int64_t> bytes(nodes_);
    bytes[shelf->node] = shelf->filled;
    shelf->block->Shrink(bytes);
  }
}

Pages Tier::Victims(int64_t bytes) {
  // Every shelf gives the same share of its pages.
  struct Candidate {
    double depth;
    std::shared_ptr<Page> page;
  };
  if (bytes <= 0) return {};
  std::vector<Candidate> candidates;
  for (const auto& shelf : Shelves()) {
    for (size_t i = 0; i < shelf->pages.size(); ++i) {
      const double depth = (static_cast<double>(i) + 0.5) / std::ssize(shelf->pages);
      if (auto page = shelf->pages[i].lock()) candidates.push_back({depth, std::move(page)});
    }
  }
  std::ranges::sort(candidates, std::greater(), &Candidate::depth);
  Pages victims;
  for (auto next = candidates.begin(); bytes > 0 && next != candidates.end(); ++next) {
    bytes -= victims.emplace_back(std::move(next->page))->bytes;
  }
  return victims;
}

absl::Status Tier::Evict(const Pages& victims, Disk::Extent& space) {
  absl::Status written;
  for (const std::shared_ptr<Page>& page : victims) {
    FARSTEP_RETURN_IF_ERROR(pool_.Use(page, Access::kRead, [&](std::byte* contents) {
      const std::span bytes(contents, page->bytes);
      Disk::Extent extent = space.Split(page->bytes);
      written = disk_.Write(extent.offset(), bytes);
      if (!written.ok()) return;
      page->checksum = checkpoint::Checksum(bytes);
      page->extent = std::move(extent);
      page->home = nullptr;
      std::exchange(page->shelf, nullptr)->filled -= page->bytes;
      page->spilled = true;
    }));
    if (!written.ok()) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "no state could be spilled to make room: {}; check that disk",
                   MessageOf(written));
    }
    spilled_.push_back(page);
  }
  Compact();
  return absl::OkStatus();
}

absl::Status Tier::CheckFixed(std::span<const int64_t> bytes_per_node, int64_t bookkeeping) {
  const MutexLock placing(placing_);
  return CheckRoomFor(Cost(bytes_per_node, bookkeeping));
}

absl::Status Tier::CheckRoomFor(int64_t fixed) const {
  const int64_t most = std::max<int64_t>(Room() + Movable(), 0);
  if (fixed <= most) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "needs {} of memory for gradients, which are never spilled, but only {} of the "
               "server's {} budget can be freed; raise --memory or add servers",
               FormatExactly(fixed), FormatExactly(most), FormatBytes(memory_.budget()));
}

absl::StatusOr<std::unique_ptr<MemoryBudget::Block>> Tier::Admit(
    std::span<const int64_t> bytes_per_node, int64_t bookkeeping, const Pages& pages) {
  const MutexLock placing(placing_);
  Compact();
  const int64_t fixed = Cost(bytes_per_node, bookkeeping);
  FARSTEP_RETURN_IF_ERROR(CheckRoomFor(fixed));
  int64_t room = Room() - fixed;
  const Pages victims = Victims(-room);
  const std::vector<size_t> order = Scattered(pages.size());
  Pages staying;
  for (const size_t i : order) {
    pages[i]->spilled = pages[i]->bytes > room;
    if (!pages[i]->spilled) room -= staying.emplace_back(pages[i])->bytes;
  }

  const auto reclaim = [&](int64_t bytes) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (auto next = spilled_.begin(); bytes > 0 && next != spilled_.end(); ++next) {
      if (const auto page = next->lock()) bytes -= pool_.DropWeights(page);
    }
  };
  FARSTEP_ASSIGN_OR_RETURN(
      Disk::Extent space,
      disk_.Reserve(BytesOf(victims) + BytesOf(pages) - BytesOf(staying), reclaim));
  FARSTEP_RETURN_IF_ERROR(Evict(victims, space));
  FARSTEP_ASSIGN_OR_RETURN(auto block, memory_.Allocate(bytes_per_node, bookkeeping));
  FARSTEP_ASSIGN_OR_RETURN(const auto shelves, NewShelves(staying));
  for (const auto& page : staying) Shelve(page, shelves[page->node]);
  // In the model's order, so that an update runs through the file.
  for (const auto& page : pages) {
    if (page->spilled) page->extent = space.Split(page->bytes);
  }
  std::erase_if(spilled_, [](const auto& page) { return page.expired(); });
  for (size_t i = order.size(); i > 0; --i) {
    if (const auto& page = pages[order[i - 1]]; page->spilled) spilled_.push_back(page);
  }
  return block;
}

void Tier::Promote() {
  if (spilled_.empty()) return;
  Pages chosen;
  size_t rest = spilled_.size();
  for (int64_t room = std::min(Room(), kMostPromoted); rest > 0; --rest) {
    const std::shared_ptr<Page> page = spilled_[rest - 1].lock();
    if (page == nullptr) continue;
    if (page->bytes > room) break;
    room -= chosen.emplace_back(page)->bytes;
  }
  const auto shelves = NewShelves(chosen);
  if (!shelves.ok()) return;
  spilled_.resize(rest);
  for (const std::shared_ptr<Page>& page : chosen) {
    const auto bring = [&](std::byte* contents) {
      std::memcpy(Shelve(page, (*shelves)[page->node]), contents, page->bytes);
      page->extent = {};
      page->checksum.reset();
      page->weights.Drop();
      page->spilled = false;
    };
    // A page that fails stays as it is, and ends its job at its next use.
    pool_.Use(page, Access::kRead, bring).IgnoreError();
  }
}

void Tier::Tidy() {
  const MutexLock placing(placing_);
  Compact();
  Promote();
  disk_.Sweep();
}

}  // namespace farstep::server
