// What needs no GPU, simulated or real.

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "client/device/device.h"
#include "common/net/ucx/session.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/tile.h"
#include "tests/client/cluster.h"
#include "tests/client/device/bytes.h"

namespace farstep::client {
namespace {

using kernels::kTileThreads;
using kernels::Tile;

// Every short length, and those around one and two rounds of a block's threads.
std::vector<uint32_t> Lengths() {
  std::vector<uint32_t> lengths = {kernels::kTileBytes};
  for (const uint32_t start :
       {0U, kTileThreads - 20, 8 * kTileThreads - 20, 16 * kTileThreads - 20}) {
    for (uint32_t i = 0; i < 40; ++i) lengths.push_back(start + i);
  }
  return lengths;
}

TEST(TileTest, PackAndUnpackCopyExactlyTheTile) {
  for (const uint32_t length : Lengths()) {
    const Bytes source = RandomBytes(length + 64, length);
    for (int offset = 16; offset < 32; ++offset) {
      Bytes tensor = source;
      Bytes packed(source.size());
      const Tile tile{tensor.data() + offset, packed.data() + 16, length};
      for (uint32_t thread = 0; thread < kTileThreads; ++thread) PackShare(tile, thread);
      Bytes expected(source.size());
      std::copy_n(source.begin() + offset, length, expected.begin() + 16);
      ASSERT_TRUE(packed == expected) << length << " bytes at " << offset;

      std::fill_n(tile.tensor, length, std::byte{0xFF});
      const Bytes edited = tensor;
      for (const uint64_t sum : {1, 0}) {
        for (uint32_t thread = 0; thread < kTileThreads; ++thread) UnpackShare(tile, &sum, thread);
        ASSERT_TRUE(tensor == (sum == 0 ? source : edited)) << length << " bytes at " << offset;
      }
    }
  }
}

TEST(TileTest, SharesAddUpToTheChecksumOfTheCpu) {
  for (const uint32_t length : Lengths()) {
    Bytes bytes = RandomBytes(kernels::kTileBytes + length + 16, length);
    for (int offset = 0; offset < 8; ++offset) {
      std::byte* start = bytes.data() + offset;
      uint64_t sum = 0;
      for (const Tile& tile :
           {Tile{start, nullptr, kernels::kTileBytes},
            Tile{start + kernels::kTileBytes, nullptr, length, kernels::kTileBytes / 8}}) {
        for (uint32_t thread = 0; thread < kTileThreads; ++thread)
          sum += ChecksumShare(tile, thread);
      }
      ASSERT_EQ(sum, kernels::Checksum(start, kernels::kTileBytes + length))
          << length << " bytes at " << offset;
    }
  }
}

TEST(GpuNameTest, GivesTheLogicalAndThePhysicalGpu) {
  EXPECT_EQ(GpuName(2, nullptr), "cuda:2 (physical GPU 2)");
  EXPECT_EQ(GpuName(0, "3,5"), "cuda:0 (physical GPU 3)");
  EXPECT_EQ(GpuName(1, "3, 5"), "cuda:1 (physical GPU 5)");
  EXPECT_EQ(GpuName(1, "GPU-8932f937,MIG-c6d4f1ef"), "cuda:1 (physical GPU MIG-c6d4f1ef)");
  EXPECT_EQ(GpuName(2, "3,5"), "cuda:2 (not in CUDA_VISIBLE_DEVICES='3,5')");
  EXPECT_EQ(GpuName(0, ""), "cuda:0 (not in CUDA_VISIBLE_DEVICES='')");
}

TEST(GpuDirectTest, NeedsALaneWhoseCardHasRegisteredTheGpusMemory) {
  const auto report = [](const std::string& devices) {
    return "#  allocated 2M at address 0x7f00 with cuda_cpy, pagesize: 4K\n#  registered on: " +
           devices + " \n#\n#  rkey size: 90\n";
  };
  EXPECT_TRUE(ucx::ReadsGpuMemory("ucx rc_mlx5/mlx5_0:1", report("cuda_cpy mlx5_0 cuda_ipc")));
  EXPECT_TRUE(ucx::ReadsGpuMemory("ucx cuda_ipc/cuda+dc_mlx5/mlx5_1:1", report("mlx5_1")));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx rc_mlx5/mlx5_0:1", report("cuda_cpy cuda_ipc")));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx rc_mlx5/mlx5_1:1", report("cuda_cpy mlx5_10")));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx tcp/eth0", report("cuda_cpy tcp mlx5_0")));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx rc_mlx5/mlx5_0:1", ""));
}

TEST(GpuDirectTest, AUcxThatCannotBeAskedNeedsThePeerMemoryModule) {
  const std::string report = "<Failed to convert a memunits string>\n";
  const Scratch root;
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx rc_verbs/mlx5_0:1", report, root.path()));
  std::filesystem::create_directories(root / "sys/kernel/mm/memory_peers/nv_mem");
  std::ofstream(root / "sys/kernel/mm/memory_peers/nv_mem/version") << "1.3";
  EXPECT_TRUE(ucx::ReadsGpuMemory("ucx rc_verbs/mlx5_0:1", report, root.path()));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx tcp/eth0:1", report, root.path()));
  EXPECT_FALSE(ucx::ReadsGpuMemory("ucx rc_verbs/mlx5_0:1", "", root.path()));
}

}  // namespace
}  // namespace farstep::client
