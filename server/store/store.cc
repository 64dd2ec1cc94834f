#include "server/store/store.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/placement.h"
#include "common/protocol/spill.h"
#include "kernels/random_bits.h"

namespace farstep::server {
namespace {

absl::StatusOr<Tensors> CheckTensors(const v1::RegisterRequest& request, const Tensors& kept,
                                     int servers) {
  if (std::ssize(kept) + request.tensors_size() > kMaxTensors) {
    return Invalid("a job may have at most {} tensors", kMaxTensors);
  }
  std::unordered_set<std::string_view> names;
  int64_t chunks = 0;
  for (const auto& tensor : kept) {
    names.insert(tensor->spec.name());
    chunks += tensor->spec.placement_size();
  }
  Tensors tensors;
  for (const v1::Tensor& spec : request.tensors()) {
    FARSTEP_ASSIGN_OR_RETURN(const int64_t elements, CountElements(spec));
    if (!names.insert(spec.name()).second) {
      return Invalid("two tensors are named {}", Quoted(spec.name()));
    }
    if (spec.placement_size() != ChunkCount(elements) ||
        std::any_of(spec.placement().begin(), spec.placement().end(),
                    [&](uint32_t server) { return std::cmp_greater_equal(server, servers); })) {
      return Invalid("tensor {} needs one of {} servers for each of its {} chunks",
                     Quoted(spec.name()), servers, ChunkCount(elements));
    }
    chunks += spec.placement_size();
    if (chunks > kMaxChunks) return Invalid("a job may have at most {} chunks", kMaxChunks);
    tensors.push_back(std::make_shared<StoredTensor>(
        StoredTensor{spec, kept.size() + tensors.size(), elements, kernels::KeyOf(spec.name())}));
  }
  return tensors;
}

// Continues from what the job has on each node, so that tensors added one by one spread too.
ChunkPlacer NodePlacer(const Tensors& kept, const Workers& workers) {
  std::vector<int64_t> threads(workers.nodes());
  std::vector<int64_t> loads(workers.nodes());
  for (int node = 0; node < workers.nodes(); ++node) threads[node] = workers.ThreadsOn(node);
  for (const auto& tensor : kept) {
    for (const StoredChunk& chunk : tensor->chunks) loads[chunk.node] += chunk.data.size();
  }
  return {std::move(threads), std::move(loads)};
}

// Calls place(chunk, offset on its node) for each extension, and returns each node's bytes.
template <typename Place>
std::vector<int64_t> LayOutExtensions(const Tensors& tensors, int nodes, Place place) {
  std::vector<int64_t> bytes(nodes);
  for (const auto& tensor : tensors) {
    for (StoredChunk& chunk : tensor->chunks) {
      place(chunk, bytes[chunk.node]);
      bytes[chunk.node] +=
          Chunk::ExtensionBytes(chunk.data.layout(), chunk.data.size(), chunk.data.dtype());
    }
  }
  return bytes;
}

absl::StatusOr<std::unique_ptr<MemoryBudget::Block>> Admit(Storage storage,
                                                           std::span<const int64_t> bytes_per_node,
                                                           int64_t bookkeeping,
                                                           const Pages& pages) {
  return storage.tier != nullptr ? storage.tier->Admit(bytes_per_node, bookkeeping, pages)
                                 : storage.memory.Allocate(bytes_per_node, bookkeeping);
}

}  // namespace

StoredChunk* StoredTensor::Find(uint32_t index) {
  const auto found = std::ranges::lower_bound(chunks, index, {}, &StoredChunk::index);
  return found != chunks.end() && found->index == index ? &*found : nullptr;
}

absl::StatusOr<Tensors> AdmitTensors(const v1::RegisterRequest& request, const Tensors& kept,
                                     const Tensors& lent, uint32_t server, int servers,
                                     Storage storage, const Workers& workers) {
  FARSTEP_ASSIGN_OR_RETURN(Tensors tensors, CheckTensors(request, kept, servers));
  if (tensors.empty()) return tensors;

  // A lent chunk stays where it is. Its slot's contents are forgotten.
  for (size_t id = kept.size(); id < std::min(lent.size(), kept.size() + tensors.size()); ++id) {
    StoredTensor& tensor = *tensors[id - kept.size()];
    if (tensor.elements != lent[id]->elements || tensor.spec.dtype() != lent[id]->spec.dtype() ||
        &LayoutOf(tensor.spec) != &LayoutOf(lent[id]->spec)) {
      return Invalid("tensor {} is not as it was before the move", Quoted(tensor.spec.name()));
    }
    for (const StoredChunk& old : lent[id]->chunks) {
      if (tensor.spec.placement(static_cast<int>(old.index)) != server) continue;
      tensor.chunks.push_back(
          {.data = Chunk(old.data.layout(), old.data.size(), old.data.dtype(),
                         old.page ? nullptr : old.data.state(), old.data.slot(), old.index),
           .index = old.index,
           .node = old.node,
           .block = old.block,
           .page = old.page,
           .writing = true});
    }
  }

  const auto apart = [&](int64_t size) {
    return storage.tier != nullptr && size >= kLeastSpilledElements;
  };
  // Calls place(tensor, chunk, size, node) for each chunk that is new here.
  const auto lay_out = [&](auto place) {
    ChunkPlacer placer = NodePlacer(kept, workers);
    for (size_t id = kept.size(); const auto& tensor : tensors) {
      StoredTensor* lender = id < lent.size() ? lent[id++].get() : nullptr;
      for (int index = 0; index < tensor->spec.placement_size(); ++index) {
        if (tensor->spec.placement(index) != server || (lender && lender->Find(index))) continue;
        const int64_t size = ChunkSize(tensor->elements, index);
        place(*tensor, static_cast<uint32_t>(index), size, placer.Deal(size));
      }
    }
  };

  int64_t bookkeeping = 0;
  for (const auto& tensor : tensors) {
    bookkeeping += static_cast<int64_t>(sizeof(StoredTensor) + tensor->spec.SpaceUsedLong() +
                                        tensor->chunks.size() * sizeof(StoredChunk));
  }
  std::vector<int64_t> bytes(workers.nodes());
  std::vector<int64_t> slot_bytes(workers.nodes());
  lay_out([&](StoredTensor& tensor, uint32_t, int64_t size, int node) {
    const StateLayout& layout = LayoutOf(tensor.spec);
    const int64_t slot = Chunk::SlotBytes(layout, size, DtypeOf(tensor.spec));
    slot_bytes[node] += slot;
    bytes[node] += slot + (apart(size) ? 0 : Chunk::StateBytes(layout, size));
    bookkeeping += static_cast<int64_t>(sizeof(StoredChunk) + (apart(size) ? sizeof(Page) : 0));
  });
  Pages pages;
  if (storage.tier != nullptr) {
    // First, since the pages of an absurd request would themselves take much memory.
    FARSTEP_RETURN_IF_ERROR(storage.tier->CheckFixed(bytes, bookkeeping));
    std::shared_ptr<const std::string> name;
    lay_out([&](StoredTensor& tensor, uint32_t index, int64_t size, int node) {
      if (!apart(size)) return;
      if (!name || *name != tensor.spec.name()) {
        name = std::make_shared<const std::string>(tensor.spec.name());
      }
      const int64_t page_bytes = Disk::Align(Chunk::StateBytes(LayoutOf(tensor.spec), size));
      pages.emplace_back(new Page{storage.tier->pool(), page_bytes, node, name, index});
      if (LayoutOf(tensor.spec).trained()) pages.back()->weights = {size, DtypeOf(tensor.spec)};
    });
    int64_t largest = 0;
    for (const auto& page : pages) largest = std::max(largest, page->bytes);
    FARSTEP_RETURN_IF_ERROR(storage.tier->FitBuffersTo(largest));
  }
  FARSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<MemoryBudget::Block> block,
                           Admit(storage, bytes, bookkeeping, pages));
  block->OfferForPinning(slot_bytes);
  auto page = pages.begin();
  std::vector<int64_t> next_slot(workers.nodes());
  std::vector<int64_t> next_state = slot_bytes;
  lay_out([&](StoredTensor& tensor, uint32_t index, int64_t size, int node) {
    const StateLayout& layout = LayoutOf(tensor.spec);
    const Dtype dtype = DtypeOf(tensor.spec);
    std::byte* const start = block->OnNode(node);
    tensor.chunks.push_back(
        {Chunk(layout, size, dtype, apart(size) ? nullptr : start + next_state[node],
               start + next_slot[node], index),
         index, node, block, apart(size) ? *page++ : nullptr});
    next_slot[node] += Chunk::SlotBytes(layout, size, dtype);
    if (!apart(size)) next_state[node] += Chunk::StateBytes(layout, size);
  });
  for (const auto& tensor : tensors) {
    tensor->memory = block;
    std::ranges::sort(tensor->chunks, {}, &StoredChunk::index);
  }
  return tensors;
}

void Compact(std::vector<StoredChunk*> chunks, int nodes) {
  std::map<MemoryBudget::Block*, std::vector<int64_t>> filled;
  const auto slide = [&](const StoredChunk& chunk, const std::byte* from, int64_t bytes) {
    int64_t& offset = filled.try_emplace(chunk.block.get(), nodes).first->second[chunk.node];
    std::byte* to = chunk.block->OnNode(chunk.node) + std::exchange(offset, offset + bytes);
    if (to != from) std::memmove(to, from, bytes);
    return to;
  };
  // In the order in which they lie, so that all moves are towards the front.
  std::ranges::sort(chunks, {}, [](const StoredChunk* chunk) { return chunk->data.slot(); });
  for (StoredChunk* chunk : chunks) {
    Chunk& data = chunk->data;
    data.PlaceSlot(
        slide(*chunk, data.slot(), Chunk::SlotBytes(data.layout(), data.size(), data.dtype())));
  }
  const auto slot_bytes = filled;
  std::erase_if(chunks, [](const StoredChunk* chunk) { return chunk->page != nullptr; });
  std::ranges::sort(chunks, {}, [](const StoredChunk* chunk) { return chunk->data.state(); });
  for (StoredChunk* chunk : chunks) {
    Chunk& data = chunk->data;
    data.PlaceState(slide(*chunk, data.state(), Chunk::StateBytes(data.layout(), data.size())));
  }
  for (const auto& [block, bytes] : filled) {
    block->Shrink(bytes);
    block->OfferForPinning(slot_bytes.at(block));
  }
}

bool AnyChunk(const Tensors& tensors, bool (*test)(const StoredChunk&)) {
  return std::ranges::any_of(
      tensors, [&](const auto& tensor) { return std::ranges::any_of(tensor->chunks, test); });
}

absl::StatusOr<std::shared_ptr<MemoryBudget::Block>> AdmitExtensions(const Tensors& tensors,
                                                                     Storage storage, int nodes) {
  const std::vector<int64_t> bytes = LayOutExtensions(tensors, nodes, [](auto&&...) {});
  auto block = Admit(storage, bytes, 0, {});
  FARSTEP_RETURN_IF_ERROR(
      At("summing gradients takes 2 more bytes per 16-bit parameter", block.status()));
  return std::shared_ptr<MemoryBudget::Block>(*std::move(block));
}

void Extend(const Tensors& tensors, const std::shared_ptr<MemoryBudget::Block>& block, int nodes) {
  LayOutExtensions(tensors, nodes, [&](StoredChunk& chunk, int64_t offset) {
    chunk.data.Extend(block->OnNode(chunk.node) + offset);
  });
  for (const auto& tensor : tensors) tensor->extension = block;
}

absl::StatusOr<std::vector<std::unique_ptr<PublishedTensor>>> AdmitPublished(const Tensors& tensors,
                                                                             Storage storage,
                                                                             int nodes) {
  // Calls place(tensor's index, chunk, average, offset on its node), and returns each node's bytes.
  const auto lay_out = [&](auto place) {
    std::vector<int64_t> bytes(nodes);
    for (size_t i = 0; i < tensors.size(); ++i) {
      for (const StoredChunk& chunk : tensors[i]->chunks) {
        for (const bool average : {false, true}) {
          if (average && !tensors[i]->spec.average()) continue;
          place(i, chunk, average, bytes[chunk.node]);
          bytes[chunk.node] += PublishedChunk::Bytes(chunk.data.size(), chunk.data.dtype());
        }
      }
    }
    return bytes;
  };
  auto bookkeeping = static_cast<int64_t>(tensors.size() * sizeof(PublishedTensor));
  const std::vector<int64_t> bytes =
      lay_out([&](auto&&...) { bookkeeping += sizeof(PublishedChunk); });
  auto admitted = Admit(storage, bytes, bookkeeping, {});
  FARSTEP_RETURN_IF_ERROR(
      At("publishing takes 5 more bytes per 16-bit parameter, and 10 with an average",
         admitted.status()));
  const std::shared_ptr<MemoryBudget::Block> block = *std::move(admitted);
  std::vector<std::unique_ptr<PublishedTensor>> copies(tensors.size());
  for (auto& copy : copies) copy = std::make_unique<PublishedTensor>(PublishedTensor{block});
  lay_out([&](size_t i, const StoredChunk& chunk, bool average, int64_t offset) {
    (average ? copies[i]->average : copies[i]->weights)
        .emplace_back(chunk.data.size(), chunk.data.dtype(), block->OnNode(chunk.node) + offset);
  });
  return copies;
}

Footprint FootprintOf(const Tensors& tensors) {
  std::set<const MemoryBudget::Block*> blocks = {nullptr};
  Footprint bytes;
  const auto count = [&](const std::shared_ptr<MemoryBudget::Block>& block) {
    if (blocks.insert(block.get()).second) bytes.memory += block->bytes();
  };
  for (const auto& tensor : tensors) {
    count(tensor->memory);
    count(tensor->extension);
    if (tensor->published) count(tensor->published->memory);
    for (const StoredChunk& chunk : tensor->chunks) {
      count(chunk.block);
      if (chunk.page) (chunk.Spilled() ? bytes.disk : bytes.memory) += chunk.page->bytes;
    }
  }
  return bytes;
}

}  // namespace farstep::server
