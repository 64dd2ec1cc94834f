#include "common/base/bytes.h"

#include <array>
#include <cmath>
#include <cstddef>

#include "absl/strings/str_format.h"

namespace farstep {

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  constexpr double kRoundsToNextUnit = 1023.95;
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; std::abs(value) >= kRoundsToNextUnit; ++unit) value /= 1024;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, value, kUnits[unit]);
}

std::string FormatExactly(int64_t bytes) {
  return absl::StrFormat("%s (%d bytes)", FormatBytes(bytes), bytes);
}

}  // namespace farstep
