#include "checkpoint/series.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "checkpoint/manifest.h"
#include "common/base/status.h"

namespace farstep::checkpoint {
namespace {

// Names by their numbers, newest first.
using Saves = std::multimap<uint64_t, std::string, std::greater<>>;

absl::StatusOr<Saves> SavesIn(const Folder& series) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> names, series.List());
  Saves saves;
  for (const std::string& name : names) {
    const std::vector<std::string> parts = absl::StrSplit(name, "-step-");
    uint32_t number = 0;
    uint64_t step = 0;
    if (parts.size() == 2 && absl::SimpleAtoi(parts[0], &number) &&
        absl::SimpleAtoi(parts[1], &step)) {
      saves.emplace(number, name);
    }
  }
  return saves;
}

}  // namespace

std::string SeriesOf(const std::string& folder, const std::string& job) {
  if (job.empty()) return folder;
  std::string name = absl::StrReplaceAll(job, {{"%", "%25"}, {"/", "%2F"}});
  if (name[0] == '.') name.replace(0, 1, "%2E");
  return folder + "/" + name;
}

absl::StatusOr<std::vector<std::string>> ListSeries(const std::string& series) {
  std::vector<std::string> paths;
  std::error_code error;
  if (!std::filesystem::exists(series, error) && !error) return paths;
  FARSTEP_ASSIGN_OR_RETURN(const Folder folder, Folder::Open(series));
  FARSTEP_ASSIGN_OR_RETURN(const Saves saves, SavesIn(folder));
  for (const auto& [number, name] : saves) {
    const std::string path = folder.path() + "/" + name;
    // One that cannot be looked into may well be a checkpoint, and its reader will say what is
    // wrong.
    if (std::filesystem::exists(path + "/" + kManifestName, error) || error) paths.push_back(path);
  }
  return paths;
}

int64_t StepOf(const std::string& path) {
  int64_t step = 0;
  return absl::SimpleAtoi(path.substr(path.rfind('-') + 1), &step) ? step : 0;
}

absl::Status SetAside(const std::string& path) {
  const std::filesystem::path whole = path;
  FARSTEP_ASSIGN_OR_RETURN(const Folder series, Folder::Open(whole.parent_path()));
  return series.Publish(whole.filename(), whole.filename().string() + ".damaged");
}

absl::StatusOr<Folder> ExtendSeries(const std::string& series, int64_t step) {
  FARSTEP_ASSIGN_OR_RETURN(const Folder folder, Folder::Make(series));
  FARSTEP_ASSIGN_OR_RETURN(const Saves saves, SavesIn(folder));
  const uint64_t number = saves.empty() ? 1 : saves.begin()->first + 1;
  return Folder::Make(fmt::format("{}/{:06}-step-{}", folder.path(), number, step));
}

absl::Status PruneSeries(const std::string& series, int64_t keep,
                         const std::vector<std::string>& spared) {
  FARSTEP_ASSIGN_OR_RETURN(const Folder folder, Folder::Open(series));
  FARSTEP_ASSIGN_OR_RETURN(const Saves saves, SavesIn(folder));
  absl::Status status;
  int64_t whole = 0;
  for (const auto& [number, name] : saves) {
    // A link to a checkpoint elsewhere is left alone.
    const absl::StatusOr<Folder> save = folder.Confine(folder.path() + "/" + name);
    if (!save.ok() || std::ranges::count(spared, save->path()) > 0) continue;
    const absl::StatusOr<bool> finished = HasManifest(*save);
    status.Update(finished.status());
    if (!finished.ok()) continue;
    // One without a manifest that is newer than every checkpoint may still be under way.
    if (*finished ? ++whole <= keep : whole == 0) continue;
    // The manifest goes first, so that a crash leaves no checkpoint that lacks shards.
    save->Remove(kManifestName);
    FARSTEP_RETURN_IF_ERROR(save->Sync());
    if (HasManifest(*save).value_or(true)) return BadFile("cannot remove {}", Quoted(save->path()));
    Sweep(*save, {});
    folder.Remove(name);
  }
  return status;
}

absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& path) {
  FARSTEP_ASSIGN_OR_RETURN(Folder folder, Folder::Open(path));
  FARSTEP_ASSIGN_OR_RETURN(const bool single, HasManifest(folder));
  if (!single) {
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> series, ListSeries(path));
    if (!series.empty()) {
      FARSTEP_ASSIGN_OR_RETURN(folder, Folder::Open(series[0]));
    }
  }
  FARSTEP_ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
  return Checkpoint{std::move(folder), std::move(manifest)};
}

}  // namespace farstep::checkpoint
