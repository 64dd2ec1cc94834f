#include "checkpoint/owner.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "checkpoint/damage.h"
#include "checkpoint/locks.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/net/address.h"

namespace farstep::checkpoint {
namespace {

constexpr const char* kOwnerName = ".owner";
constexpr int64_t kMaxOwnerBytes = 1 << 20;

std::vector<std::string> ServersIn(const std::string& text) {
  return SplitAddresses(text.substr(text.find('\n') + 1));
}

}  // namespace

std::vector<std::string> ServersOfLiveOwner(const Folder& series) {
  if (!IsLocked(series, kOwnerName)) return {};
  return ServersIn(series.ReadAll(kOwnerName, kMaxOwnerBytes).value_or(""));
}

SeriesOwner::SeriesOwner(std::string series)
    : series_(std::move(series)), id_(fmt::format("{:016x}", RandomId())) {}

absl::Status SeriesOwner::Claim(const std::vector<std::string>& servers) {
  FARSTEP_ASSIGN_OR_RETURN(const Folder folder, Folder::Make(series_));
  const std::string text = fmt::format("{}\n{}\n", id_, absl::StrJoin(servers, "\n"));
  if (lock_) {
    const absl::StatusOr<std::string> found = folder.ReadAll(kOwnerName, kMaxOwnerBytes);
    if (!found.ok() && !IsDamage(found.status())) return found.status();
    if (found.ok() && *found == text) return absl::OkStatus();
    if (found.ok() && !found->starts_with(id_)) {
      return BadFile("another job of this name, on {}, has taken {} over; save to another folder",
                     Printable(absl::StrJoin(ServersIn(*found), ", ")), Quoted(folder.path()));
    }
  }
  const std::string unpublished = fmt::format("{}-{}", kOwnerName, id_);
  const absl::Cleanup tidy = [&] { folder.Remove(unpublished); };
  FARSTEP_RETURN_IF_ERROR(folder.Write(unpublished, AsBytes(text)));
  FARSTEP_ASSIGN_OR_RETURN(Handle lock, LockNewFile(folder, unpublished));
  FARSTEP_RETURN_IF_ERROR(folder.Publish(unpublished, kOwnerName));
  lock_.emplace(std::move(lock));
  return absl::OkStatus();
}

}  // namespace farstep::checkpoint
