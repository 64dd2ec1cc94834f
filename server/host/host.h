// What the machine really allows this process: the host's figures, capped by every enclosing cgroup
// (version 1 or 2) and by the process's own limits.

#ifndef FARSTEP_SERVER_HOST_HOST_H_
#define FARSTEP_SERVER_HOST_HOST_H_

#include <cstdint>
#include <filesystem>
#include <string>

namespace farstep::server {

// Bytes that can be touched right now without swapping or an OOM kill. Reclaimable page cache
// counts as free. `root` is where /proc and /sys are found.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

// Threads worth running: the CPUs in the affinity mask, capped by the cgroup's quota. At least one.
int UsableCpus(const std::filesystem::path& root = "/");

// The same for all processes and containers under one running kernel.
std::string HostId();

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_HOST_HOST_H_
