#include "cli/framework_checkpoint.h"

#include <filesystem>
#include <system_error>
#include <vector>

namespace farstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStateFolder = "farstep";
constexpr const char* kStatesExtension = ".farstep";

bool HasOptimizerFile(const fs::path& folder) {
  std::error_code unknown;
  return exists(folder / "optimizer.pt", unknown) || exists(folder / "optimizer.bin", unknown);
}

// Lightning's file has a second state beside it only while it is being replaced.
std::optional<fs::path> OnlyEntry(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (!it->path().filename().string().starts_with('.')) entries.push_back(it->path());
  }
  return entries.size() == 1 ? std::optional(entries[0]) : std::nullopt;
}

// The file to which a folder of states belongs.
std::optional<fs::path> FileOfStates(fs::path states) {
  std::error_code unknown;
  if (states.extension() != kStatesExtension) return std::nullopt;
  return is_regular_file(states.replace_extension(), unknown) ? std::optional(states)
                                                              : std::nullopt;
}

}  // namespace

std::optional<FrameworkCheckpoint> FindFrameworkCheckpoint(const std::string& given) {
  std::error_code unknown;
  const fs::path path = fs::canonical(given, unknown);
  const fs::path parent = path.parent_path();
  if (path.empty()) return std::nullopt;
  const std::optional<fs::path> file = is_regular_file(path, unknown) ? path : FileOfStates(path);
  if (file) {
    const fs::path states = file->string() + kStatesExtension;
    if (!is_directory(states, unknown) && file->extension() != ".ckpt") return std::nullopt;
    return FrameworkCheckpoint{*file, OnlyEntry(states).value_or(states)};
  }
  if (is_directory(path / kStateFolder, unknown) && HasOptimizerFile(path)) {
    return FrameworkCheckpoint{path, path / kStateFolder};
  }
  if (path.filename() == kStateFolder && HasOptimizerFile(parent)) {
    return FrameworkCheckpoint{parent, given};
  }
  if (const std::optional<fs::path> owner = FileOfStates(parent); owner && OnlyEntry(parent)) {
    return FrameworkCheckpoint{*owner, given};
  }
  return std::nullopt;
}

std::optional<FrameworkCheckpoint> AnyFrameworkCheckpointIn(const std::string& folder) {
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (auto found = FindFrameworkCheckpoint(it->path())) return found;
  }
  return std::nullopt;
}

}  // namespace farstep::cli
