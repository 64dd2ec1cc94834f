#include "tests/simulated_gpu/kernels.h"

#include <array>
#include <utility>

#include "kernels/cuda/quantize_tile.h"
#include "kernels/cuda/tile.h"
#include "tests/simulated_gpu/memory.h"

namespace farstep::simulated_gpu {

using kernels::kTileThreads;
using kernels::Tile;

struct Kernel {
  const char* name;
  // One block. `sums` is on the device.
  void (*run)(const Operation& operation, Tile tile, const uint64_t* sums);
};

namespace {

// Turns a device address into one that the CPU can follow. False after a fault.
bool Reach(const Operation& operation, std::byte*& address, size_t bytes, Use use) {
  address = AccessByKernel(operation, address, bytes, use);
  return address != nullptr;
}

// The tile's own sum as the CPU reaches it, which becomes its sum 0. Null after a fault.
uint64_t* ReachSum(const Operation& operation, Tile& tile, const uint64_t* sums, Use use) {
  const uint64_t* own = sums + std::exchange(tile.sum, 0);
  return reinterpret_cast<uint64_t*>(AccessByKernel(operation, own, sizeof(uint64_t), use));
}

void Pack(const Operation& operation, Tile tile, const uint64_t*) {
  if (Reach(operation, tile.tensor, tile.bytes, Use::kRead) &&
      Reach(operation, tile.packed, tile.bytes, Use::kWrite)) {
    for (uint32_t thread = 0; thread < kTileThreads; ++thread) kernels::PackShare(tile, thread);
  }
}

void Unpack(const Operation& operation, Tile tile, const uint64_t* sums) {
  const uint64_t* sum = ReachSum(operation, tile, sums, Use::kRead);
  if (sum != nullptr && Reach(operation, tile.tensor, tile.bytes, Use::kWrite) &&
      Reach(operation, tile.packed, tile.bytes, Use::kRead)) {
    for (uint32_t thread = 0; thread < kTileThreads; ++thread)
      kernels::UnpackShare(tile, sum, thread);
  }
}

// All of the block that its header announces.
bool ReachBlock(const Operation& operation, std::byte*& block) {
  std::byte* header = block;
  return Reach(operation, header, sizeof(kernels::DeltaHeader), Use::kRead) &&
         Reach(operation, block, reinterpret_cast<kernels::DeltaHeader*>(header)->Bytes(),
               Use::kRead);
}

void Patch(const Operation& operation, Tile tile, const uint64_t* sums) {
  const uint64_t* sum = ReachSum(operation, tile, sums, Use::kRead);
  if (sum != nullptr && Reach(operation, tile.tensor, tile.bytes, Use::kWrite) &&
      ReachBlock(operation, tile.packed)) {
    for (uint32_t thread = 0; thread < kTileThreads; ++thread)
      kernels::PatchShare(tile, sum, thread);
  }
}

void Checksum(const Operation& operation, Tile tile, const uint64_t* sums) {
  uint64_t* sum = ReachSum(operation, tile, sums, Use::kWrite);
  if (sum == nullptr || !Reach(operation, tile.tensor, tile.bytes, Use::kRead)) return;
  for (uint32_t thread = 0; thread < kTileThreads; ++thread) {
    *sum += kernels::ChecksumShare(tile, thread);
  }
}

void Quantize(const Operation& operation, Tile tile, const uint64_t* sums) {
  using kernels::QuantizeSpec;
  const auto* own = reinterpret_cast<const QuantizeSpec*>(sums) + std::exchange(tile.sum, 0);
  const auto* spec = reinterpret_cast<const QuantizeSpec*>(
      AccessByKernel(operation, own, sizeof(QuantizeSpec), Use::kRead));
  if (spec == nullptr) return;
  const int64_t written = kernels::QuantizedBytes(tile.bytes / SizeOf(spec->dtype), spec->bits);
  if (Reach(operation, tile.tensor, tile.bytes, Use::kRead) &&
      Reach(operation, tile.packed, written, Use::kWrite)) {
    for (uint32_t thread = 0; thread < kTileThreads; ++thread) {
      kernels::QuantizeShare(tile, spec, thread);
    }
  }
}

constexpr std::array<Kernel, 5> kKernels = {{{"FarstepPack", Pack},
                                             {"FarstepUnpack", Unpack},
                                             {"FarstepPatch", Patch},
                                             {"FarstepQuantize", Quantize},
                                             {"FarstepChecksum", Checksum}}};

}  // namespace

const Kernel* FindKernel(std::string_view name) {
  for (const Kernel& kernel : kKernels) {
    if (name == kernel.name) return &kernel;
  }
  return nullptr;
}

CUresult SubmitKernel(Stream& stream, const Kernel& kernel, unsigned blocks, unsigned threads,
                      void** arguments) {
  if (blocks == 0 || threads != kTileThreads) return CUDA_ERROR_INVALID_VALUE;
  const Tile* table = *static_cast<const Tile**>(arguments[0]);
  const uint64_t* sums = *static_cast<uint64_t**>(arguments[1]);
  Submit(stream, {kernel.name, [=](const Operation& operation) {
                    auto* tiles = reinterpret_cast<Tile*>(
                        AccessByKernel(operation, table, blocks * sizeof(Tile), Use::kRead));
                    for (unsigned i = 0; tiles != nullptr && i < blocks; ++i) {
                      kernel.run(operation, tiles[i], sums);
                    }
                    return true;
                  }});
  return CUDA_SUCCESS;
}

}  // namespace farstep::simulated_gpu
