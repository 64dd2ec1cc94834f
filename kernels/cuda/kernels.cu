// Each kernel is launched with one block of kTileThreads for each tile, and is found by its name.

#include "kernels/cuda/quantize_tile.h"
#include "kernels/cuda/tile.h"

using farstep::kernels::kTileThreads;
using farstep::kernels::Tile;

extern "C" __global__ void __launch_bounds__(kTileThreads)
    FarstepPack(const Tile* tiles, uint64_t* /*sums*/) {
  farstep::kernels::PackShare(tiles[blockIdx.x], threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kTileThreads)
    FarstepUnpack(const Tile* tiles, uint64_t* sums) {
  farstep::kernels::UnpackShare(tiles[blockIdx.x], sums, threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kTileThreads)
    FarstepPatch(const Tile* tiles, uint64_t* sums) {
  farstep::kernels::PatchShare(tiles[blockIdx.x], sums, threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kTileThreads)
    FarstepQuantize(const Tile* tiles, const farstep::kernels::QuantizeSpec* specs) {
  farstep::kernels::QuantizeShare(tiles[blockIdx.x], specs, threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kTileThreads)
    FarstepChecksum(const Tile* tiles, uint64_t* sums) {
  constexpr int kWarp = 32;
  static_assert(kTileThreads % kWarp == 0, "every lane takes part in the shuffles");
  const Tile& tile = tiles[blockIdx.x];
  unsigned long long sum = farstep::kernels::ChecksumShare(tile, threadIdx.x);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sum += __shfl_down_sync(0xffffffff, sum, distance);
  }
  if (threadIdx.x % kWarp == 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&sums[tile.sum]), sum);
  }
}
