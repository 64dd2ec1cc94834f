#include "client/device/pins.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::client {

int64_t Pins::DefaultBound() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4; }

Device::Memory Pins::Allocate(Device& device, int64_t bytes) {
  const MutexLock lock(mutex_);
  if (!enabled_) return nullptr;
  absl::StatusOr<Device::Memory> memory = device.AllocatePinned(bytes);
  if (memory.ok()) return *std::move(memory);
  Disable(bytes, memory.status());
  return nullptr;
}

std::optional<ByteSpans> Pins::Pin(Device& device, const ByteSpans& parts, int most) {
  // The driver refuses a copy that runs from one pinned range into the next.
  ByteSpans runs;
  std::vector<std::shared_ptr<Pinnable::Section>> sections;  // By run.
  for (std::span<const std::byte> rest : parts) {
    while (!rest.empty()) {
      std::shared_ptr<Pinnable::Section> section = Pinnable::Find(rest.data());
      if (section == nullptr) return std::nullopt;
      const std::byte* end = std::to_address(section->memory().end());
      const auto run = rest.first(std::min<size_t>(rest.size(), end - rest.data()));
      rest = rest.subspan(run.size());
      if (!runs.empty() && sections.back() == section &&
          std::to_address(runs.back().end()) == run.data()) {
        runs.back() = {runs.back().data(), runs.back().size() + run.size()};
        continue;
      }
      if (std::ssize(runs) == most) return std::nullopt;
      runs.push_back(run);
      sections.push_back(std::move(section));
    }
  }
  for (const auto& section : sections) {
    if (!Hold(device, section)) return std::nullopt;
  }
  return runs;
}

void Pins::Release() {
  const MutexLock lock(mutex_);
  for (const auto& section : std::exchange(held_, {})) section->Drop();
}

bool Pins::Hold(Device& device, const std::shared_ptr<Pinnable::Section>& section) {
  const MutexLock lock(mutex_);
  if (held_.contains(section)) return true;
  if (!enabled_) return false;
  std::erase_if(held_, [](const auto& held) { return !held->pinned(); });
  const int64_t bytes = std::ssize(section->memory());
  int64_t total = bytes;
  for (const auto& held : held_) total += std::ssize(held->memory());
  const absl::Status status = total > bound_
                                  ? OutOfOrder("a rank pins at most {}", FormatBytes(bound_))
                                  : section->Hold(std::bind_front(&Device::Pin, &device));
  if (status.ok()) {
    held_.insert(section);
  } else {
    Disable(bytes, status);
  }
  return status.ok();
}

void Pins::Disable(int64_t bytes, const absl::Status& reason) {
  enabled_ = false;
  LogWarning(
      "could not pin {} of host memory, so GPU transfers will be slower ({}); pin_memory=False "
      "silences this",
      FormatBytes(bytes), MessageOf(reason));
}

}  // namespace farstep::client
