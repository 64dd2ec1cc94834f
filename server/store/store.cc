#include "server/store/store.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/placement.h"
#include "common/protocol/replicas.h"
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
    const auto places = [&](const auto& list) {
      return list.size() == ChunkCount(elements) &&
             std::all_of(list.begin(), list.end(),
                         [&](uint32_t server) { return std::cmp_less(server, servers); });
    };
    if (!places(spec.placement()) || !(spec.backups().empty() || places(spec.backups()))) {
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
    for (const auto& chunk : tensor->chunks) loads[chunk->node] += chunk->data.size();
  }
  return {std::move(threads), std::move(loads)};
}

// These two give the bytes that a chunk lacks.
int64_t MissingExtension(const StoredTensor&, const StoredChunk& chunk) {
  const Chunk& data = chunk.data;
  return data.CanSum() ? 0 : Chunk::ExtensionBytes(data.layout(), data.size(), data.dtype());
}
int64_t MissingCopies(const StoredTensor& tensor, const StoredChunk& chunk) {
  return IsPublished(tensor.spec) && !chunk.published ? PublishedCopies::Bytes(chunk.data) : 0;
}

// Calls place(chunk, offset on its node) for each that lacks bytes, and returns each node's.
template <typename Place>
std::vector<int64_t> LayOutMissing(const Tensors& tensors, int nodes,
                                   int64_t (*missing)(const StoredTensor&, const StoredChunk&),
                                   Place place) {
  std::vector<int64_t> bytes(nodes);
  for (const auto& tensor : tensors) {
    for (const auto& chunk : tensor->chunks) {
      const int64_t own = missing(*tensor, *chunk);
      if (own > 0) place(*chunk, bytes[chunk->node]);
      bytes[chunk->node] += own;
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

// Adds to `tensors` the chunks that are `wanted`, in one block. `kept` are the job's other ones.
absl::Status AdmitChunks(const Tensors& tensors,
                         absl::FunctionRef<bool(const StoredTensor&, int index)> wanted,
                         int64_t bookkeeping, const Tensors& kept, Storage storage,
                         const Workers& workers) {
  const auto apart = [&](int64_t size) {
    return storage.tier != nullptr && size >= kLeastSpilledElements;
  };
  // Calls place(tensor, chunk, size, node) for each chunk that is wanted.
  const auto lay_out = [&](auto place) {
    ChunkPlacer placer = NodePlacer(kept, workers);
    for (const auto& tensor : tensors) {
      for (int index = 0; index < tensor->spec.placement_size(); ++index) {
        if (!wanted(*tensor, index)) continue;
        const int64_t size = ChunkSize(tensor->elements, index);
        place(*tensor, static_cast<uint32_t>(index), size, placer.Deal(size));
      }
    }
  };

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
    tensor.chunks.push_back(std::make_shared<StoredChunk>(
        StoredChunk{Chunk(layout, size, dtype, apart(size) ? nullptr : start + next_state[node],
                          start + next_slot[node], index),
                    index, node, block, apart(size) ? *page++ : nullptr}));
    next_slot[node] += Chunk::SlotBytes(layout, size, dtype);
    if (!apart(size)) next_state[node] += Chunk::StateBytes(layout, size);
  });
  for (const auto& tensor : tensors) {
    tensor->memory = block;
    std::ranges::sort(tensor->chunks, {}, &StoredChunk::index);
  }
  return absl::OkStatus();
}

}  // namespace

PublishedCopies::PublishedCopies(const Chunk& chunk, std::shared_ptr<MemoryBudget::Block> block,
                                 std::byte* start)
    : block(std::move(block)),
      memory(start, Bytes(chunk)),
      weights(chunk.size(), chunk.dtype(), start) {
  if (!chunk.layout().average()) return;
  average.emplace(chunk.size(), chunk.dtype(), start + memory.size() / 2);
}

int64_t PublishedCopies::Bytes(const Chunk& chunk) {
  return (chunk.layout().average() ? 2 : 1) * PublishedChunk::Bytes(chunk.size(), chunk.dtype());
}

StoredChunk* StoredTensor::Find(uint32_t index) const {
  const auto found = std::ranges::lower_bound(chunks, index, {}, &StoredChunk::index);
  return found != chunks.end() && (*found)->index == index ? found->get() : nullptr;
}

bool NeedsCopies(const StoredTensor& tensor) {
  return std::ranges::any_of(tensor.chunks,
                             [&](const auto& chunk) { return MissingCopies(tensor, *chunk) > 0; });
}

absl::StatusOr<Tensors> AdmitTensors(const v1::RegisterRequest& request, const Tensors& kept,
                                     const Tensors& lent, uint32_t server, int servers,
                                     Storage storage, const Workers& workers) {
  FARSTEP_ASSIGN_OR_RETURN(Tensors tensors, CheckTensors(request, kept, servers));
  if (tensors.empty()) return tensors;
  const auto is_own = [&](const StoredTensor& tensor, int64_t index) {
    return PairOf(tensor.spec, index).Has(static_cast<int>(server));
  };

  // A lent chunk stays where it is. Its slot's contents are forgotten.
  for (size_t id = kept.size(); id < std::min(lent.size(), kept.size() + tensors.size()); ++id) {
    StoredTensor& tensor = *tensors[id - kept.size()];
    if (tensor.elements != lent[id]->elements || tensor.spec.dtype() != lent[id]->spec.dtype() ||
        &LayoutOf(tensor.spec) != &LayoutOf(lent[id]->spec)) {
      return Invalid("tensor {} is not as it was before the move", Quoted(tensor.spec.name()));
    }
    for (const auto& old : lent[id]->chunks) {
      if (!is_own(tensor, old->index)) continue;
      tensor.chunks.push_back(std::make_shared<StoredChunk>(StoredChunk{
          .data = Chunk(old->data.layout(), old->data.size(), old->data.dtype(),
                        old->page ? nullptr : old->data.state(), old->data.slot(), old->index),
          .index = old->index,
          .node = old->node,
          .block = old->block,
          .page = old->page,
          .writing = true}));
    }
  }

  int64_t bookkeeping = 0;
  for (const auto& tensor : tensors) {
    bookkeeping += static_cast<int64_t>(sizeof(StoredTensor) + tensor->spec.SpaceUsedLong() +
                                        tensor->chunks.size() * sizeof(StoredChunk));
  }
  const auto is_new = [&](const StoredTensor& tensor, int index) {
    return is_own(tensor, index) && !(tensor.id < lent.size() && lent[tensor.id]->Find(index));
  };
  FARSTEP_RETURN_IF_ERROR(AdmitChunks(tensors, is_new, bookkeeping, kept, storage, workers));
  return tensors;
}

absl::StatusOr<Tensors> AdmitPieces(const google::protobuf::RepeatedPtrField<v1::Piece>& pieces,
                                    const Tensors& tensors, Storage storage,
                                    const Workers& workers) {
  Tensors by_id(tensors.size());
  Tensors listed;
  std::set<std::pair<size_t, int>> wanted;
  for (const v1::Piece& piece : pieces) {
    wanted.emplace(piece.tensor(), piece.chunk());
    if (by_id[piece.tensor()]) continue;
    const StoredTensor& like = *tensors[piece.tensor()];
    by_id[like.id] = listed.emplace_back(std::make_shared<StoredTensor>(
        StoredTensor{like.spec, like.id, like.elements, like.rounding_key}));
  }
  const auto is_wanted = [&](const StoredTensor& tensor, int index) {
    return wanted.contains({tensor.id, index});
  };
  FARSTEP_RETURN_IF_ERROR(AdmitChunks(listed, is_wanted, 0, tensors, storage, workers));
  return by_id;
}

void ReleaseWhenUnused(StoredChunk& chunk) {
  const Chunk& data = chunk.data;
  std::vector<std::pair<std::shared_ptr<MemoryBudget::Block>, std::span<std::byte>>> parts;
  const auto add = [&](const auto& block, std::byte* start, int64_t bytes) {
    if (block) parts.emplace_back(block, std::span(start, bytes));
  };
  add(chunk.block, data.slot(), Chunk::SlotBytes(data.layout(), data.size(), data.dtype()));
  if (!chunk.page) add(chunk.block, data.state(), Chunk::StateBytes(data.layout(), data.size()));
  add(chunk.extension, data.extension(),
      Chunk::ExtensionBytes(data.layout(), data.size(), data.dtype()));
  if (chunk.published) parts.emplace_back(chunk.published->block, chunk.published->memory);
  chunk.release = std::shared_ptr<void>(nullptr, [parts = std::move(parts)](void*) {
    for (const auto& [block, part] : parts) block->Release(part);
  });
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
  return std::ranges::any_of(tensors, [&](const auto& tensor) {
    return std::ranges::any_of(tensor->chunks, [&](const auto& chunk) { return test(*chunk); });
  });
}

absl::StatusOr<std::shared_ptr<MemoryBudget::Block>> AdmitExtensions(const Tensors& tensors,
                                                                     Storage storage, int nodes) {
  const auto bytes = LayOutMissing(tensors, nodes, MissingExtension, [](auto&&...) {});
  auto block = Admit(storage, bytes, 0, {});
  FARSTEP_RETURN_IF_ERROR(
      At("summing gradients takes 2 more bytes per 16-bit parameter", block.status()));
  return std::shared_ptr<MemoryBudget::Block>(*std::move(block));
}

void Extend(const Tensors& tensors, const std::shared_ptr<MemoryBudget::Block>& block, int nodes) {
  LayOutMissing(tensors, nodes, MissingExtension, [&](StoredChunk& chunk, int64_t offset) {
    chunk.data.Extend(block->OnNode(chunk.node) + offset);
    chunk.extension = block;
  });
}

absl::StatusOr<std::shared_ptr<MemoryBudget::Block>> AdmitPublished(const Tensors& tensors,
                                                                    Storage storage, int nodes) {
  int64_t bookkeeping = 0;
  const auto bytes = LayOutMissing(tensors, nodes, MissingCopies,
                                   [&](auto&&...) { bookkeeping += sizeof(PublishedCopies); });
  auto block = Admit(storage, bytes, bookkeeping, {});
  FARSTEP_RETURN_IF_ERROR(
      At("publishing takes 5 more bytes per 16-bit parameter, and 10 with an average",
         block.status()));
  return std::shared_ptr<MemoryBudget::Block>(*std::move(block));
}

void AddPublished(const Tensors& tensors, const std::shared_ptr<MemoryBudget::Block>& block,
                  int nodes) {
  LayOutMissing(tensors, nodes, MissingCopies, [&](StoredChunk& chunk, int64_t offset) {
    chunk.published =
        std::make_unique<PublishedCopies>(chunk.data, block, block->OnNode(chunk.node) + offset);
  });
}

Footprint FootprintOf(const Tensors& tensors) {
  std::set<const MemoryBudget::Block*> blocks = {nullptr};
  Footprint bytes;
  const auto count = [&](const std::shared_ptr<MemoryBudget::Block>& block) {
    if (blocks.insert(block.get()).second) bytes.memory += block->bytes();
  };
  for (const auto& tensor : tensors) {
    count(tensor->memory);
    for (const auto& chunk : tensor->chunks) {
      count(chunk->block);
      count(chunk->extension);
      if (chunk->published) count(chunk->published->block);
      if (chunk->page) (chunk->Spilled() ? bytes.disk : bytes.memory) += chunk->page->bytes;
    }
  }
  return bytes;
}

}  // namespace farstep::server
