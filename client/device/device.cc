#include "client/device/device.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace farstep::client {

std::string GpuName(int index, const char* visible) {
  if (visible == nullptr) return fmt::format("cuda:{0} (physical GPU {0})", index);
  // Each entry is a number or a UUID, and either identifies the card.
  const std::vector<std::string> entries = absl::StrSplit(visible, ',', absl::SkipWhitespace());
  if (index < 0 || index >= std::ssize(entries)) {
    return fmt::format("cuda:{} (not in CUDA_VISIBLE_DEVICES={})", index, Quoted(visible));
  }
  return fmt::format("cuda:{} (physical GPU {})", index,
                     Printable(std::string(absl::StripAsciiWhitespace(entries[index]))));
}

}  // namespace farstep::client
