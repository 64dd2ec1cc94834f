// The manifest, whose arrival is what makes a folder a checkpoint.

#ifndef FARSTEP_CHECKPOINT_MANIFEST_H_
#define FARSTEP_CHECKPOINT_MANIFEST_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/files.h"
#include "farstep/v1/checkpoint.pb.h"

namespace farstep::checkpoint {

// Readers pass over fields and enum values that they do not know, so a new rule or layout needs a
// new format.
inline constexpr uint32_t kNewestFormat = 2;
inline constexpr const char* kManifestName = "manifest.json";

// The oldest format that can hold its tensors. Format 1 has only fp32 Adam, without an average.
uint32_t FormatFor(const v1::Manifest& manifest);

absl::StatusOr<std::string> EncodeManifest(const v1::Manifest& manifest);
// Checks all that can be checked without the shards.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string_view text);
// An error if the storage does not say.
absl::StatusOr<bool> HasManifest(const Folder& folder);
absl::StatusOr<v1::Manifest> ReadManifest(const Folder& folder);

// Removes the files that saves have made, except the shards of `kept`, and none of the user's.
void Sweep(const Folder& folder, const v1::Manifest& kept);

// One save into a folder, which may hold an earlier checkpoint. That stays whole until the new one
// is. Unless it has been published, a draft takes its files with it.
class Draft {
 public:
  explicit Draft(Folder folder);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  // Makes the marker, and keeps other saves out of the folder.
  absl::Status Begin();

  const Folder& folder() const { return folder_; }
  // Whoever sees this file sees the same storage.
  std::string marker() const { return id_ + ".marker"; }
  std::string ShardName(int index) const;

  // The shards have been synced, by whoever wrote them.
  absl::Status Publish(const v1::Manifest& manifest);

 private:
  const Folder folder_;
  const std::string id_;
  std::optional<Handle> marker_lock_;
  bool keep_shards_ = false;
};

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_MANIFEST_H_
