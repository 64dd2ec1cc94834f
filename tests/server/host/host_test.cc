#include "server/host/host.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

namespace farstep::server {
namespace {

constexpr int64_t kHostBytes = 1'024'000;

class HostTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "host_test_XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
    Write("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:  1000 kB");
  }

  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& file, const std::string& text) {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text << '\n';
  }

  // The process is in `group`, and the hierarchy from `subtree` down is mounted at /cg.
  void JoinVersion2(const std::string& group, const std::string& subtree = "/") {
    Write("proc/self/cgroup", "0::" + group);
    Write("proc/self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 " + subtree +
                                     " /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  }

  // The same, at /memory and /cpu, beside a version 2 hierarchy that has no controllers.
  void JoinVersion1(const std::string& group, const std::string& subtree = "/") {
    Write("proc/self/cgroup", "0::/\n5:cpuset:/\n4:memory:" + group + "\n3:cpu,cpuacct:" + group);
    std::string mounts = "30 20 0:26 / /cg rw - cgroup2 cgroup2 rw\n";
    mounts += "31 20 0:27 / /cpuset rw - cgroup cgroup rw,cpuset\n";
    mounts += "32 20 0:28 " + subtree + " /memory rw - cgroup cgroup rw,memory\n";
    mounts += "33 20 0:29 " + subtree + " /cpu rw - cgroup cgroup rw,cpu,cpuacct";
    Write("proc/self/mountinfo", mounts);
  }

  void LimitVersion2(const std::string& folder, const std::string& max, int current) {
    Write(folder + "/memory.max", max);
    Write(folder + "/memory.current", std::to_string(current));
  }

  void LimitVersion1(const std::string& folder, const std::string& limit, int usage) {
    Write(folder + "/memory.limit_in_bytes", limit);
    Write(folder + "/memory.usage_in_bytes", std::to_string(usage));
  }

  int CpusWithoutQuota() const { return UsableCpus(root_ / "nothing"); }

  std::filesystem::path root_;
};

TEST_F(HostTest, NodesOutsideTheCpusetOrInAGpuDoNotCount) {
  for (const std::string node : {"0", "1", "2", "10"}) {
    std::string info;
    for (const char* line : {" MemTotal:  900 kB", " MemFree:  100 kB", " Active(file):  20 kB",
                             " Inactive(file):  3 kB"}) {
      info.append("Node ").append(node).append(line).append("\n");
    }
    Write("sys/devices/system/node/node" + node + "/meminfo", info);
  }
  Write("sys/devices/system/node/node0/cpulist", "0-71");
  constexpr int64_t kNodeBytes = int64_t{123} * 1024;
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
  Write("proc/self/status", "Mems_allowed_list:\t0-1,10");
  EXPECT_EQ(AvailableMemory(root_), kHostBytes - kNodeBytes);
  Write("proc/driver/nvidia/gpus/0009:01:00.0/numa_status", "Node: 1\nStatus: online");
  Write("proc/driver/nvidia/gpus/0019:01:00.0/numa_status", "Node: 0");
  EXPECT_EQ(AvailableMemory(root_), kHostBytes - 2 * kNodeBytes);
}

TEST_F(HostTest, WithoutLimitsTheHostDecides) { EXPECT_EQ(AvailableMemory(root_), kHostBytes); }

TEST_F(HostTest, WithoutProcTheKernelIsAsked) { EXPECT_GT(AvailableMemory(root_ / "nothing"), 0); }

TEST_F(HostTest, LimitsAboveTheHostChangeNothing) {
  JoinVersion2("/a");
  LimitVersion2("cg/a", "max", 100);
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
  JoinVersion1("/a");
  LimitVersion1("memory/a", "9223372036854771712", 100);
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
}

TEST_F(HostTest, PageCacheIsFreeButSharedMemoryIsNot) {
  JoinVersion2("/a");
  LimitVersion2("cg/a", "5000", 4000);
  Write("cg/a/memory.stat", "file 3000\nshmem 2300\ninactive_file 500\nactive_file 200");
  EXPECT_EQ(AvailableMemory(root_), 1700);
}

TEST_F(HostTest, Version1CountsTheCacheOfDescendants) {
  JoinVersion1("/a");
  LimitVersion1("memory/a", "5000", 4000);
  Write("memory/a/memory.stat", "active_file 1\ntotal_inactive_file 500\ntotal_active_file 200");
  EXPECT_EQ(AvailableMemory(root_), 1700);
}

TEST_F(HostTest, TheAncestorWithLeastRoomDecides) {
  JoinVersion2("/a/b/c");
  LimitVersion2("cg/a", "9000", 8500);
  LimitVersion2("cg/a/b", "2000", 100);
  LimitVersion2("cg/a/b/c", "max", 100);
  LimitVersion2("cg/a/sibling", "10", 0);
  EXPECT_EQ(AvailableMemory(root_), 500);
}

TEST_F(HostTest, TheThrottlingLimitCountsAndRoomIsNeverNegative) {
  JoinVersion2("/a");
  LimitVersion2("cg/a", "9000", 1000);
  Write("cg/a/memory.high", "3000");
  EXPECT_EQ(AvailableMemory(root_), 2000);
  Write("cg/a/memory.high", "900");
  EXPECT_EQ(AvailableMemory(root_), 0);
}

TEST_F(HostTest, AContainerWithItsOwnNamespaceIsLimitedAtTheMountPoint) {
  JoinVersion2("/");
  LimitVersion2("cg", "5000", 1000);
  EXPECT_EQ(AvailableMemory(root_), 4000);
}

TEST_F(HostTest, AContainerThatMountsOnlyItsSubtreeFindsItsGroup) {
  JoinVersion1("/pods/a\\x2db:c/inner", "/pods/a\\134x2db:c");
  LimitVersion1("memory", "5000", 1000);
  EXPECT_EQ(AvailableMemory(root_), 4000);
  LimitVersion1("memory/inner", "3000", 1000);
  EXPECT_EQ(AvailableMemory(root_), 2000);
}

TEST_F(HostTest, Version1SeesTheLimitOfAnAncestorThatIsNotMounted) {
  JoinVersion1("/pod/box", "/pod/box");
  LimitVersion1("memory", "9223372036854771712", 1000);
  Write("memory/memory.stat", "hierarchical_memory_limit 5000");
  EXPECT_EQ(AvailableMemory(root_), 4000);
}

TEST_F(HostTest, AMountOfAnotherGroupIsIgnored) {
  JoinVersion2("/ours", "/theirs");
  LimitVersion2("cg", "5000", 1000);
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
}

TEST_F(HostTest, ProcessLimitsCountWhatIsAlreadyMapped) {
  Write("proc/self/status", "VmSize:\t     100 kB\nVmData:\t      10 kB");
  Write("proc/self/limits",
        "Max data size  unlimited  unlimited  bytes\nMax address space  204800  unlimited  bytes");
  EXPECT_EQ(AvailableMemory(root_), 102'400);
  Write("proc/self/limits",
        "Max data size  20480  unlimited  bytes\nMax address space  204800  unlimited  bytes");
  EXPECT_EQ(AvailableMemory(root_), 10'240);
}

TEST_F(HostTest, MalformedFilesSetNoLimit) {
  JoinVersion2("/a");
  LimitVersion2("cg/a", "plenty", 0);
  Write("cg/a/cpu.max", "100 0");
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
  EXPECT_EQ(UsableCpus(root_), CpusWithoutQuota());
  Write("proc/self/cgroup", "nonsense");
  Write("proc/self/mountinfo", "1 2 - cgroup2");
  EXPECT_EQ(AvailableMemory(root_), kHostBytes);
}

TEST_F(HostTest, AQuotaIsRoundedUpAndInherited) {
  JoinVersion2("/a/b");
  Write("cg/a/b/cpu.max", "max 100000");
  EXPECT_EQ(UsableCpus(root_), CpusWithoutQuota());
  Write("cg/a/cpu.max", "150000 100000");
  EXPECT_EQ(UsableCpus(root_), std::min(CpusWithoutQuota(), 2));
  Write("cg/a/cpu.max", "10000 100000");
  EXPECT_EQ(UsableCpus(root_), 1);
}

TEST_F(HostTest, Version1HasAQuotaToo) {
  JoinVersion1("/a");
  Write("cpu/a/cpu.cfs_period_us", "50000");
  Write("cpu/a/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(UsableCpus(root_), CpusWithoutQuota());
  Write("cpu/a/cpu.cfs_quota_us", "50000");
  EXPECT_EQ(UsableCpus(root_), 1);
}

TEST_F(HostTest, TheAffinityMaskCapsALargerQuota) {
  JoinVersion2("/a");
  Write("cg/a/cpu.max", "800000 100000");
  std::thread([&] {
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(UsableCpus(root_), 1);
  }).join();
}

TEST_F(HostTest, OpenMpSettingsAreIgnored) {
  const int cpus = UsableCpus();
  setenv("OMP_NUM_THREADS", cpus == 1 ? "2" : "1", 1);
  EXPECT_EQ(UsableCpus(), cpus);
  unsetenv("OMP_NUM_THREADS");
}

}  // namespace
}  // namespace farstep::server
