#include "checkpoint/view_log.h"

#include <google/protobuf/util/json_util.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "checkpoint/damage.h"
#include "checkpoint/files.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace farstep::checkpoint {
namespace {

constexpr const char* kViewsFolder = "/.views";
constexpr int64_t kMaxViewBytes = 4 << 20;

}  // namespace

std::set<uint64_t> ViewLog::JobsIn(const std::string& series) {
  const absl::StatusOr<Folder> folder = Folder::Open(series + kViewsFolder);
  if (!folder.ok()) return {};
  std::set<uint64_t> jobs;
  for (const std::string& name : folder->List().value_or(std::vector<std::string>())) {
    uint64_t job = 0;
    if (name.ends_with(".json") && absl::SimpleHexAtoi(name.substr(0, 16), &job)) jobs.insert(job);
  }
  return jobs;
}

std::string ViewLog::NameOf(int64_t index) const {
  return fmt::format("{:016x}-{:06}.json", job_, index);
}

absl::StatusOr<std::optional<v1::View>> ViewLog::ReadNewest() {
  const absl::StatusOr<Folder> folder = Folder::Open(series_ + kViewsFolder);
  if (!folder.ok()) return std::nullopt;
  std::optional<std::string> newest;
  for (next_ = 0;; ++next_) {
    absl::StatusOr<std::string> text = folder->ReadAll(NameOf(next_), kMaxViewBytes);
    if (IsDamage(text.status())) break;
    FARSTEP_ASSIGN_OR_RETURN(newest, std::move(text));
  }
  if (!newest) return std::nullopt;
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::View view;
  if (google::protobuf::util::JsonStringToMessage(*newest, &view, options).ok()) return view;
  return BadFile("{} is malformed", Quoted(folder->path() + "/" + NameOf(next_ - 1)));
}

absl::Status ViewLog::Append(const v1::View& view) {
  std::string text;
  const auto printed = google::protobuf::util::MessageToJsonString(view, &text);
  if (!printed.ok()) return Invalid("the view cannot be written: {}", printed.ToString());
  FARSTEP_ASSIGN_OR_RETURN(const Folder folder, Folder::Make(series_ + kViewsFolder));
  const std::string draft = fmt::format("{:016x}.draft", RandomId());
  const absl::Cleanup tidy = [&] { folder.Remove(draft); };
  FARSTEP_RETURN_IF_ERROR(folder.Write(draft, AsBytes(text + "\n")));
  absl::Status status = folder.Link(draft, NameOf(next_));
  // If only the sync has failed, the index is taken all the same.
  if (!absl::IsAlreadyExists(status) && folder.Has(NameOf(next_))) ++next_;
  return status;
}

void ViewLog::Erase() {
  const absl::StatusOr<Folder> folder = Folder::Open(series_ + kViewsFolder);
  while (folder.ok() && next_ > 0) folder->Remove(NameOf(--next_));
}

}  // namespace farstep::checkpoint
