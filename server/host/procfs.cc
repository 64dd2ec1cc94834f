#include "server/host/procfs.h"

#include <algorithm>
#include <fstream>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace farstep::server {

Lines ReadLines(const std::filesystem::path& file) {
  Lines lines;
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string FirstLine(const std::filesystem::path& file) {
  const Lines lines = ReadLines(file);
  return lines.empty() ? "" : lines.front();
}

Lines ListFolder(const std::filesystem::path& folder) {
  Lines names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::optional<int64_t> Number(const Lines& lines, absl::string_view key, size_t column) {
  for (absl::string_view line : lines) {
    if (!absl::ConsumePrefix(&line, key)) continue;
    const std::vector<absl::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    int64_t number = 0;
    if (column < words.size() && absl::SimpleAtoi(words[column], &number) && number >= 0) {
      return number;
    }
    break;
  }
  return std::nullopt;
}

}  // namespace farstep::server
