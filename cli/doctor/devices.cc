// The checks of RDMA cards and GPUs. They go by what the drivers publish, so they disturb no run.

#include <algorithm>
#include <cstdlib>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/doctor/checks.h"
#include "client/device/device.h"
#include "common/base/status.h"
#include "common/net/ucx/session.h"
#include "server/host/procfs.h"

namespace farstep::cli {
namespace {

using server::FirstLine;
using server::Lines;
using server::ListFolder;
using std::filesystem::path;

// What kernels that were built with CUDA 13 need.
constexpr int kLeastDriver = 580;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void CheckUcxDevices(const path& root, const Lines& active, Findings& findings) {
  const std::string chosen = Variable("UCX_NET_DEVICES");
  if (chosen == "all" || chosen.starts_with('^')) return;
  const Lines interfaces = ListFolder(root / "sys/class/net");
  for (const std::string& device : Lines(absl::StrSplit(chosen, ',', absl::SkipEmpty()))) {
    if (std::ranges::count(active, device) + std::ranges::count(interfaces, device) > 0) continue;
    findings.Fail(fmt::format("UCX_NET_DEVICES names {}, which is no active port", Quoted(device)),
                  active.empty() ? "unset it, or name a network interface"
                                 : "name one of " + absl::StrJoin(active, ", "));
  }
}

struct Gpu {
  std::string model;
  std::string uuid;
};

// In the order of their PCI addresses, as nvidia-smi numbers them.
std::vector<Gpu> ListGpus(const path& root) {
  std::vector<Gpu> gpus;
  const path folder = root / "proc/driver/nvidia/gpus";
  for (const std::string& address : ListFolder(folder)) {
    Gpu& gpu = gpus.emplace_back();
    for (absl::string_view line : server::ReadLines(folder / address / "information")) {
      if (absl::ConsumePrefix(&line, "Model:"))
        gpu.model = std::string(absl::StripAsciiWhitespace(line));
      if (absl::ConsumePrefix(&line, "GPU UUID:"))
        gpu.uuid = std::string(absl::StripAsciiWhitespace(line));
    }
  }
  return gpus;
}

// Zero if it is not known.
int DriverSeries(const path& root) {
  for (const absl::string_view word :
       Lines(absl::StrSplit(FirstLine(root / "proc/driver/nvidia/version"), ' '))) {
    int series = 0;
    if (absl::StrContains(word, ".") && absl::SimpleAtoi(word.substr(0, word.find('.')), &series)) {
      return series;
    }
  }
  return 0;
}

void CheckVisible(const std::vector<Gpu>& gpus, const std::string& visible, Findings& findings) {
  if (visible.empty() || visible == "-1") {
    return findings.Warn("CUDA_VISIBLE_DEVICES hides every GPU", "unset it to train on them");
  }
  std::set<int> seen;
  Lines mapping;
  for (const absl::string_view word : absl::StrSplit(visible, ',', absl::SkipWhitespace())) {
    const std::string entry(absl::StripAsciiWhitespace(word));
    // The driver's files do not list the partitions of a GPU.
    if (entry.starts_with("MIG-")) return;
    int index = 0;
    if (!absl::SimpleAtoi(entry, &index)) {
      const auto matches = [&](const Gpu& gpu) { return gpu.uuid.starts_with(entry); };
      index = static_cast<int>(std::ranges::find_if(gpus, matches) - gpus.begin());
    }
    if (index < 0 || index >= std::ssize(gpus)) {
      return findings.Fail(
          fmt::format("CUDA_VISIBLE_DEVICES names {}, which is no GPU, so CUDA drops it and all "
                      "that follow",
                      Quoted(entry)),
          fmt::format("list numbers from 0 to {}, or the UUIDs of `nvidia-smi -L`",
                      gpus.size() - 1));
    }
    if (!seen.insert(index).second) {
      return findings.Fail(fmt::format("CUDA_VISIBLE_DEVICES names GPU {} twice", index),
                           "list each GPU once");
    }
    mapping.push_back(fmt::format("cuda:{} is GPU {}", mapping.size(), index));
  }
  findings.Ok(absl::StrJoin(mapping, ", "));
}

}  // namespace

Findings CheckRdma(const path& root, bool serves_ucx) {
  Findings findings;
  const path cards = root / "sys/class/infiniband";
  Lines active;
  Lines down;
  for (const std::string& card : ListFolder(cards)) {
    for (const std::string& port : ListFolder(cards / card / "ports")) {
      const path folder = cards / card / "ports" / port;
      const bool up = FirstLine(folder / "state").ends_with(" ACTIVE");
      (up ? active : down).push_back(fmt::format("{}:{}", card, port));
      if (up)
        findings.Ok(fmt::format("{} is active, {}", active.back(), FirstLine(folder / "rate")));
    }
  }
  if (active.empty() && down.empty()) {
    findings.Ok("no devices; gRPC and shared memory need none");
  } else if (active.empty()) {
    findings.Warn("no port is active: " + absl::StrJoin(down, ", "),
                  "check the cables and the subnet manager, as with `ibstat`");
  } else if (ListFolder(root / "dev/infiniband").empty()) {
    findings.Warn("/dev/infiniband is missing, so no program can use the cards",
                  "modprobe ib_uverbs; give a container --device /dev/infiniband");
  }
  CheckUcxDevices(root, active, findings);
  const std::string transport = Variable("FARSTEP_TRANSPORT");
  if (!std::set<std::string>{"", "auto", "grpc", "shm", "ucx"}.contains(transport)) {
    findings.Warn("FARSTEP_TRANSPORT is " + Quoted(transport) + ", which trainers refuse",
                  "set it to auto, grpc, shm or ucx");
  }
  const bool chosen = serves_ucx || transport == "ucx";
  if (!chosen && active.empty()) return findings;
  if (const absl::Status status = ucx::Context::Open(/*loopback=*/true).status(); !status.ok()) {
    const char* fix = "install UCX 1.13 or newer, and check UCX_TLS; or use another transport";
    chosen ? findings.Fail(MessageOf(status), fix) : findings.Warn(MessageOf(status), fix);
  }
  return findings;
}

Findings CheckGpus(const path& root) {
  Findings findings;
  const std::vector<Gpu> gpus = ListGpus(root);
  const int driver = DriverSeries(root);
  if (gpus.empty()) {
    // Some container runtimes show the driver, and hide its list.
    driver == 0 ? findings.Ok("no NVIDIA GPU; a server needs none")
                : findings.Warn(fmt::format("driver {} lists no GPU here", driver),
                                "see whether `nvidia-smi -L` does; give a container --gpus all");
    return findings;
  }
  std::set<std::string> models;
  for (const Gpu& gpu : gpus) models.insert(gpu.model);
  findings.Ok(fmt::format("{} of {}, driver {}", gpus.size(), absl::StrJoin(models, ", "), driver));
  if (!client::BuiltWithCuda()) {
    findings.Warn("this build has no CUDA path, so trainers that use it copy their tensors slowly",
                  "on a trainer's host, install Farstep again with nvcc on the PATH");
  }
  if (driver > 0 && driver < kLeastDriver) {
    findings.Warn(fmt::format("driver {} cannot load kernels that were built with CUDA 13", driver),
                  fmt::format("install driver {} or newer, or build Farstep with this host's nvcc",
                              kLeastDriver));
  }
  if (models.size() > 1 && Variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {
    findings.Warn("the GPUs differ, so CUDA numbers the fastest first, and not as nvidia-smi does",
                  "export CUDA_DEVICE_ORDER=PCI_BUS_ID");
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"))
    CheckVisible(gpus, visible, findings);
  return findings;
}

}  // namespace farstep::cli
