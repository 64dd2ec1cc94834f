#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/net/ucx/session.h"

namespace farstep::ucx {

bool ReadsGpuMemory(const std::string& lane_names, const std::string& report,
                    const std::string& root) {
  // UCX 1.13 cannot be asked for a GPU's memory. It has no dma-buf, and goes by this one file.
  const bool any_card =
      report.starts_with("<Failed to convert") &&
      access((root + "/sys/kernel/mm/memory_peers/nv_mem/version").c_str(), F_OK) == 0;
  // Such as "#  registered on: cuda_cpy mlx5_0".
  const std::pair<std::string, std::string> halves = absl::StrSplit(report, "registered on:");
  const std::string line = halves.second.substr(0, halves.second.find('\n'));
  const std::set<std::string> registered = absl::StrSplit(line, ' ', absl::SkipEmpty());
  const std::vector<std::string> lanes = absl::StrSplit(lane_names, absl::ByAnyChar(" +"));
  return std::ranges::any_of(lanes, [&](const std::string& lane) {
    // Only an RDMA lane has a card and a port, as in "rc_mlx5/mlx5_0:1".
    const std::vector<std::string> words = absl::StrSplit(lane, absl::ByAnyChar("/:"));
    return words.size() == 3 && words[0] != "tcp" && (any_card || registered.contains(words[1]));
  });
}

}  // namespace farstep::ucx
