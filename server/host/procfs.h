// Reading /proc and /sys. What cannot be read is empty: a limit or a device that the kernel does
// not show is taken to be absent.

#ifndef FARSTEP_SERVER_HOST_PROCFS_H_
#define FARSTEP_SERVER_HOST_PROCFS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace farstep::server {

using Lines = std::vector<std::string>;

Lines ReadLines(const std::filesystem::path& file);
std::string FirstLine(const std::filesystem::path& file);
// The names, sorted.
Lines ListFolder(const std::filesystem::path& folder);

// The `column`th word after `key` on the first line that starts with it. "max", "unlimited" and
// "-1", the kernel's spellings of no limit, give nothing.
std::optional<int64_t> Number(const Lines& lines, absl::string_view key = "", size_t column = 0);

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_HOST_PROCFS_H_
