#include "server/host/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "server/host/procfs.h"

namespace farstep::server {
namespace {

using std::filesystem::path;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
constexpr int64_t kKiB = 1024;

bool ListHas(absl::string_view list, absl::string_view item) {
  return absl::c_linear_search(absl::StrSplit(list, ','), item);
}

struct Membership {
  bool version1 = false;
  path group;
};

// On a host with both versions, a controller belongs to version 2 unless version 1 has it.
Membership FindMembership(const path& root, absl::string_view controller) {
  Membership unified;
  for (const std::string& line : ReadLines(root / "proc/self/cgroup")) {
    const Lines fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (ListHas(fields[1], controller)) return {.version1 = true, .group = fields[2]};
    if (fields[1].empty()) unified.group = fields[2];
  }
  return unified;
}

path UnescapeMountPath(absl::string_view text) {
  return absl::StrReplaceAll(text, {{"\\040", " "}, {"\\134", "\\"}});
}

// The folders of this process's cgroup and of those of its ancestors that are mounted.
std::vector<path> CgroupFolders(const path& root, absl::string_view controller) {
  const Membership membership = FindMembership(root, controller);
  std::vector<path> folders;
  for (const std::string& line : ReadLines(root / "proc/self/mountinfo")) {
    // ID PARENT DEVICE SUBTREE MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE SUPER_OPTIONS
    const Lines fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != (membership.version1 ? "cgroup" : "cgroup2")) continue;
    if (membership.version1 && !ListHas(fields.back(), controller)) continue;

    // A container mounts only its own subtree, yet may be told its group's path on the host.
    const path below = membership.group.lexically_relative(UnescapeMountPath(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / UnescapeMountPath(fields[4]).relative_path());
    if (below == ".") continue;
    for (const path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

int64_t RoomInCgroup(const path& folder) {
  const auto read = [&](const char* name) { return Number(ReadLines(folder / name)); };
  const Lines stat = ReadLines(folder / "memory.stat");
  const auto count = [&](const char* key) { return Number(stat, key).value_or(0); };
  int64_t limit = kUnlimited;
  int64_t held = 0;
  if (const std::optional<int64_t> current = read("memory.current")) {
    // Past memory.high the kernel swaps or stalls the process, which is no better than a refusal.
    limit = std::min(read("memory.max").value_or(limit), read("memory.high").value_or(limit));
    held = *current - count("active_file ") - count("inactive_file ");
  } else if (const std::optional<int64_t> usage = read("memory.usage_in_bytes")) {
    // The hierarchical limit covers the ancestors that a container does not mount.
    limit = std::min(read("memory.limit_in_bytes").value_or(limit),
                     Number(stat, "hierarchical_memory_limit ").value_or(limit));
    held = *usage - count("total_active_file ") - count("total_inactive_file ");
  }
  return limit - std::max<int64_t>(held, 0);
}

// Whether the node is in the process's cpuset, which is written as in "0-1,4".
bool MayUseNode(const Lines& status, int64_t node) {
  for (absl::string_view line : status) {
    if (!absl::ConsumePrefix(&line, "Mems_allowed_list:")) continue;
    for (const absl::string_view range : absl::StrSplit(line, ',')) {
      const Lines ends = absl::StrSplit(range, '-');
      if (Number({ends.front()}) <= node && node <= Number({ends.back()})) return true;
    }
    return false;
  }
  return true;
}

// On Grace Hopper and POWER9, a GPU's memory is a NUMA node of the host.
std::vector<int64_t> GpuNodes(const path& root) {
  std::vector<int64_t> nodes;
  const path gpus = root / "proc/driver/nvidia/gpus";
  for (const std::string& gpu : ListFolder(gpus)) {
    if (const auto node = Number(ReadLines(gpus / gpu / "numa_status"), "Node:"))
      nodes.push_back(*node);
  }
  return nodes;
}

// The part of MemAvailable that lies outside the cpuset, or in a GPU.
int64_t KibOnOtherNodes(const path& root) {
  const Lines status = ReadLines(root / "proc/self/status");
  const std::vector<int64_t> gpus = GpuNodes(root);
  const path nodes = root / "sys/devices/system/node";
  int64_t kib = 0;
  for (const std::string& name : ListFolder(nodes)) {
    const std::optional<int64_t> node = Number({name}, "node");
    if (!node) continue;
    const bool gpu =
        absl::c_linear_search(gpus, *node) && FirstLine(nodes / name / "cpulist").empty();
    if (!gpu && MayUseNode(status, *node)) continue;
    const Lines info = ReadLines(nodes / name / "meminfo");
    for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"}) {
      kib += Number(info, absl::StrCat("Node ", *node, " ", key)).value_or(0);
    }
  }
  return kib;
}

int64_t RoomOnHost(const path& root) {
  const std::optional<int64_t> kib = Number(ReadLines(root / "proc/meminfo"), "MemAvailable:");
  if (kib) return (*kib - KibOnOtherNodes(root)) * kKiB;
  return int64_t{sysconf(_SC_AVPHYS_PAGES)} * sysconf(_SC_PAGESIZE);
}

// RLIMIT_AS and RLIMIT_DATA.
int64_t RoomInProcess(const path& root) {
  const Lines limits = ReadLines(root / "proc/self/limits");
  const Lines status = ReadLines(root / "proc/self/status");
  const auto room = [&](const char* limit, const char* usage) {
    return Number(limits, limit).value_or(kUnlimited) - Number(status, usage).value_or(0) * kKiB;
  };
  return std::min(room("Max address space", "VmSize:"), room("Max data size", "VmData:"));
}

// Rounded up, so that all of a fractional quota can be used.
int64_t CpusInCgroup(const path& folder) {
  const Lines max = ReadLines(folder / "cpu.max");
  const std::optional<int64_t> quota =
      Number(max.empty() ? ReadLines(folder / "cpu.cfs_quota_us") : max);
  const std::optional<int64_t> period =
      max.empty() ? Number(ReadLines(folder / "cpu.cfs_period_us")) : Number(max, "", 1);
  if (!quota || !period || *period == 0) return kUnlimited;
  return (*quota + *period - 1) / *period;
}

int64_t CpusInAffinityMask() {
  // The call fails if the mask is shorter than the kernel's, which one cpu_set_t can be.
  std::vector<cpu_set_t> mask(16);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, mask.data()) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT_S(bytes, mask.data());
}

}  // namespace

int64_t AvailableMemory(const path& root) {
  int64_t room = std::min(RoomOnHost(root), RoomInProcess(root));
  for (const path& folder : CgroupFolders(root, "memory")) {
    room = std::min(room, RoomInCgroup(folder));
  }
  return std::max<int64_t>(room, 0);
}

int UsableCpus(const path& root) {
  int64_t cpus = CpusInAffinityMask();
  for (const path& folder : CgroupFolders(root, "cpu")) cpus = std::min(cpus, CpusInCgroup(folder));
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

std::string HostId() { return FirstLine("/proc/sys/kernel/random/boot_id"); }

}  // namespace farstep::server
