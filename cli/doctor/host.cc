// The checks of processors, memory and limits.

#include "server/host/host.h"

#include "absl/strings/match.h"
#include "cli/doctor/checks.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "kernels/cpu/kernels.h"
#include "server/host/procfs.h"

namespace farstep::cli {
namespace {

using server::Lines;
using server::Number;
using server::ReadLines;
using std::filesystem::path;

constexpr int64_t kKiB = 1024;
constexpr int64_t kLeastMemory = 512 << 20;

}  // namespace

Findings CheckCpu(const path& root) {
  Findings findings;
  const std::string_view best = kernels::InstructionSet();
  const int usable = server::UsableCpus(root);
  if (best == "scalar" || best == "sse4") {
    findings.Warn(fmt::format("the best instruction set is {}, so updates are slow", best),
                  "serve from a CPU with AVX2, AVX-512 or NEON; give a virtual machine its host's "
                  "CPU model");
  } else {
    findings.Ok(fmt::format("{}, {} usable CPUs", best, usable));
  }
  const auto present =
      std::ranges::count_if(ReadLines(root / "proc/cpuinfo"),
                            [](const auto& line) { return line.starts_with("processor"); });
  if (usable < present / 2) {
    findings.Warn(fmt::format("affinity or a cgroup allows only {} of {} CPUs", usable, present),
                  "for a server, raise the container's CPU limit or Slurm's --cpus-per-task");
  }
  return findings;
}

Findings CheckMemory(const path& root) {
  Findings findings;
  const int64_t available = server::AvailableMemory(root);
  const int64_t on_host =
      Number(ReadLines(root / "proc/meminfo"), "MemAvailable:").value_or(0) * kKiB;
  const char* raise = "raise the container's memory limit, Slurm's --mem, or `ulimit -v` and `-d`";
  const bool capped = available < on_host / 2;
  if (available < kLeastMemory) {
    findings.Fail(fmt::format("only {} is available", FormatBytes(available)),
                  capped ? raise : "end other programs, or use a larger host");
  } else if (capped) {
    findings.Warn(fmt::format("limits allow only {} of the host's free {}", FormatBytes(available),
                              FormatBytes(on_host)),
                  raise);
  } else {
    findings.Ok(fmt::format("{} is available, the state of about {:.2g} B parameters",
                            FormatBytes(available), static_cast<double>(available) / 14e9));
  }
  if (Number(ReadLines(root / "proc/sys/vm/overcommit_memory")) == 2) {
    findings.Warn("strict overcommit may refuse memory that is free",
                  "sysctl vm.overcommit_memory=0, or raise vm.overcommit_ratio");
  }
  return findings;
}

Findings CheckLimits(const path& root) {
  Findings findings;
  const Lines limits = ReadLines(root / "proc/self/limits");
  const std::optional<int64_t> locked = Number(limits, "Max locked memory");
  // A server's buffers, and as much again for UCX's own.
  constexpr int64_t kRdmaBytes = 2 * kMaxBytesInFlight;
  if (!locked || *locked >= kRdmaBytes) {
    findings.Ok("locked memory: " + (locked ? FormatBytes(*locked) : "unlimited"));
  } else if (server::ListFolder(root / "sys/class/infiniband").empty()) {
    findings.Ok(fmt::format("locked memory: {}, which only RDMA would mind", FormatBytes(*locked)));
  } else {
    findings.Warn(
        fmt::format("locked memory: {}, and a server needs up to {} for RDMA", FormatBytes(*locked),
                    FormatBytes(kRdmaBytes)),
        "ulimit -l unlimited; LimitMEMLOCK=infinity in systemd; --ulimit memlock=-1 in "
        "Docker; for a pod, LimitMEMLOCK=infinity in the unit of the node's container runtime");
  }
  // The server raises its soft limit itself.
  const std::optional<int64_t> files = Number(limits, "Max open files", 1);
  if (files && *files < 4096) {
    findings.Warn(fmt::format("open files: at most {}, and a server needs four a rank", *files),
                  "raise `ulimit -Hn`; LimitNOFILE= in systemd; --ulimit nofile= in Docker");
  }
  return findings;
}

Findings CheckHugePages(const path& root) {
  Findings findings;
  const std::string mode = server::FirstLine(root / "sys/kernel/mm/transparent_hugepage/enabled");
  if (mode.empty()) {
    findings.Warn("the kernel shows no transparent huge pages, so updates may be slower",
                  "serve from a kernel with CONFIG_TRANSPARENT_HUGEPAGE");
  } else if (absl::StrContains(mode, "[never]")) {
    findings.Warn("transparent huge pages are off, so admission and updates are slower",
                  "echo madvise > /sys/kernel/mm/transparent_hugepage/enabled");
  } else {
    findings.Ok("transparent huge pages are on");
  }
  const Lines memory = ReadLines(root / "proc/meminfo");
  const int64_t idle = Number(memory, "HugePages_Free:").value_or(0) *
                       Number(memory, "Hugepagesize:").value_or(0) * kKiB;
  if (idle >= int64_t{1} << 30) {
    findings.Warn(fmt::format("{} lies idle in reserved huge pages, which Farstep cannot use",
                              FormatBytes(idle)),
                  "lower vm.nr_hugepages, unless another program needs them");
  }
  return findings;
}

}  // namespace farstep::cli
