#include "cli/flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/numbers.h"
#include "cli/model_size.h"

namespace farstep::cli {
namespace {

// CLI11 reads the unit, but takes only whole numbers of it.
std::optional<double> ParseSize(const std::string& size) {
  double count = 0;
  if (absl::SimpleAtod(size, &count)) return count;
  const size_t digits = std::min(size.find_first_not_of("0123456789."), size.size());
  std::string unit = "1" + size.substr(digits);
  if (!absl::SimpleAtod(size.substr(0, digits), &count) ||
      !CLI::AsSizeValue(/*kb_is_1000=*/true)(unit).empty()) {
    return std::nullopt;
  }
  return count * std::stod(unit);
}

}  // namespace

CLI::Validator Between(double least, double most) {
  return {[=](const std::string& text) {
            double value = 0;
            const bool fits = absl::SimpleAtod(text, &value) && least <= value && value <= most;
            return fits ? "" : fmt::format("{} is not from {:g} to {:g}", text, least, most);
          },
          ""};
}

std::string InBytes(const std::string& size, double most, const std::string& range) {
  const double bytes = ParseSize(size).value_or(0);
  if (bytes >= 0x1p12 && bytes <= most) return fmt::format("{:.0f}", bytes);
  throw CLI::ValidationError(size + " is not a size from 4KiB to " + range);
}

std::string InDiskBytes(const std::string& size) {
  return InBytes(size, 0x1p60, "1EiB, such as 4TB");
}

std::string InBytesPerSecond(const std::string& rate) {
  static const std::map<std::string, double> kUnits = {
      {"Mb/s", 1e6 / 8}, {"Mbps", 1e6 / 8}, {"Mbit", 1e6 / 8}, {"MB/s", 1e6},
      {"Gb/s", 1e9 / 8}, {"Gbps", 1e9 / 8}, {"Gbit", 1e9 / 8}, {"GB/s", 1e9}};
  for (const auto& [unit, bytes] : kUnits) {
    double count = 0;
    if (rate.ends_with(unit) &&
        absl::SimpleAtod(rate.substr(0, rate.size() - unit.size()), &count) && count >= 1e-3 &&
        count <= 1e6) {
      return fmt::format("{}", count * bytes);
    }
  }
  throw CLI::ValidationError(rate + " is not a speed, such as 100Gb/s or 12.5GB/s");
}

std::string InOnes(const std::string& count) {
  if (const std::optional<int64_t> ones = ParseCount(count)) return std::to_string(*ones);
  throw CLI::ValidationError(count + " is not a count, such as 7B, 350M or 7e9");
}

CLI::Option* AddFile(CLI::App& command, const char* name, std::string& path, const char* help) {
  return command.add_option(name, path, help)
      ->type_name("FILE")
      ->check([](const std::string& given) { return given.empty() ? "the path is empty" : ""; });
}

}  // namespace farstep::cli
