#include "checkpoint/manifest.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "checkpoint/damage.h"
#include "checkpoint/locks.h"
#include "checkpoint/shard.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/protocol/decision.h"
#include "common/protocol/layout.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"
#include "common/protocol/unsaved.h"

namespace farstep::checkpoint {
namespace {

constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;
constexpr std::string_view kOpening = R"({"farstep_xxh3":")";
constexpr std::string_view kFilePrefix = "farstep-";

// The start of the file, which vouches for the rest of it.
std::string Seal(std::string_view rest) {
  return fmt::format("{}{:016x}\",", kOpening, Checksum(AsBytes(rest)));
}

bool MadeByASave(std::string_view name) {
  constexpr size_t kEnd = kFilePrefix.size() + 16;
  return name.starts_with(kFilePrefix) && name.size() > kEnd && name[kEnd] == '.' &&
         std::all_of(&name[kFilePrefix.size()], &name[kEnd], absl::ascii_isxdigit);
}

absl::Status CheckRanges(const v1::Manifest& manifest, const std::vector<int64_t>& elements) {
  std::vector<int64_t> first_chunks = {0};
  for (const int64_t count : elements)
    first_chunks.push_back(first_chunks.back() + ChunkCount(count));
  int64_t ranges = 0;
  for (const v1::Shard& shard : manifest.shards()) ranges += shard.ranges_size();
  if (ranges != first_chunks.back()) {
    return Invalid("it lists {} ranges for {} chunks", ranges, first_chunks.back());
  }
  std::vector<bool> seen(ranges);
  for (const v1::Shard& shard : manifest.shards()) {
    FARSTEP_RETURN_IF_ERROR(RunsOf(shard).status());
    for (const v1::Range& range : shard.ranges()) {
      const int64_t chunk = range.begin() / kChunkElements;
      if (range.tensor() >= elements.size() ||
          range.size() != ChunkSize(elements[range.tensor()], chunk) ||
          !LayoutOf(range).SameState(
              LayoutOf(manifest.tensors(static_cast<int>(range.tensor())))) ||
          seen[first_chunks[range.tensor()] + chunk]) {
        return Invalid("a range of tensor {} is not one of its chunks, or comes twice",
                       range.tensor());
      }
      seen[first_chunks[range.tensor()] + chunk] = true;
    }
  }
  return absl::OkStatus();
}

absl::Status Check(const v1::Manifest& manifest) {
  FARSTEP_RETURN_IF_ERROR(CheckProgress(manifest.progress()));
  if (manifest.progress().tensor_steps_size() != manifest.tensors_size() ||
      manifest.progress().loading()) {
    return Invalid("its counters do not fit its tensors");
  }
  std::set<std::string_view> names;
  std::vector<int64_t> elements;
  for (const v1::Tensor& tensor : manifest.tensors()) {
    FARSTEP_ASSIGN_OR_RETURN(elements.emplace_back(), CountElements(tensor));
    const StateLayout& layout = LayoutOf(tensor);
    if (!layout.trained() || (manifest.format() == 1 && !layout.IsDefault())) {
      return Invalid("tensor {} has the rule {}, which format {} cannot hold",
                     Quoted(tensor.name()), layout.Name(), manifest.format());
    }
    if (!names.insert(tensor.name()).second) {
      return Invalid("two tensors are named {}", Quoted(tensor.name()));
    }
  }
  return CheckRanges(manifest, elements);
}

}  // namespace

uint32_t FormatFor(const v1::Manifest& manifest) {
  const auto fits_first = [](const v1::Tensor& tensor) {
    return LayoutOf(tensor).IsDefault() || IsUnsaved(tensor);
  };
  return std::ranges::all_of(manifest.tensors(), fits_first) ? 1 : 2;
}

absl::StatusOr<std::string> EncodeManifest(const v1::Manifest& manifest) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto printed = google::protobuf::util::MessageToJsonString(manifest, &json, options);
  if (!printed.ok()) return Invalid("the manifest cannot be written: {}", printed.ToString());
  const std::string rest = json.substr(1) + "\n";
  return Seal(rest) + rest;
}

absl::StatusOr<v1::Manifest> DecodeManifest(std::string_view text) {
  if (!text.starts_with(kOpening)) {
    return Damaged("it is not a Farstep manifest, or has been edited or reformatted");
  }
  // Git and some transfers on Windows change line ends, of which there is only this one.
  const std::string rest = absl::StrReplaceAll(
      std::string(text.substr(std::min(text.size(), Seal("").size()))), {{"\r\n", "\n"}});
  if (!text.starts_with(Seal(rest))) {
    return Damaged("it fails its checksum: it is truncated or damaged, or has been edited");
  }
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::Manifest manifest;
  const auto parsed = google::protobuf::util::JsonStringToMessage("{" + rest, &manifest, options);
  if (!parsed.ok()) return BadFile("it is malformed: {}", Printable(parsed.ToString()));
  if (manifest.format() < 1 || manifest.format() > kNewestFormat) {
    return BadFile("it has format {}, but this Farstep reads formats 1 to {}; upgrade it",
                   manifest.format(), kNewestFormat);
  }
  if (const absl::Status status = Check(manifest); !status.ok()) {
    return BadFile("it is malformed: {}", MessageOf(status));
  }
  return manifest;
}

absl::StatusOr<bool> HasManifest(const Folder& folder) {
  if (folder.Has(kManifestName)) return true;
  const absl::Status opened = folder.Read(kManifestName).status();
  if (opened.ok() || IsDamage(opened)) return opened.ok();
  return opened;
}

absl::StatusOr<v1::Manifest> ReadManifest(const Folder& folder) {
  FARSTEP_ASSIGN_OR_RETURN(const bool present, HasManifest(folder));
  if (!present) {
    return Damaged("{} has no {}: it is no checkpoint, or its save has not finished",
                   Quoted(folder.path()), kManifestName);
  }
  FARSTEP_ASSIGN_OR_RETURN(const std::string text,
                           folder.ReadAll(kManifestName, kMaxManifestBytes));
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(text);
  if (manifest.ok()) return manifest;
  const absl::Status status = At(Quoted(folder.path() + "/" + kManifestName), manifest.status());
  return IsDamage(manifest.status()) ? Damaged("{}", MessageOf(status)) : status;
}

void Sweep(const Folder& folder, const v1::Manifest& kept) {
  std::set<std::string_view> needed;
  for (const v1::Shard& shard : kept.shards()) needed.insert(shard.file());
  for (const std::string& name : folder.List().value_or(std::vector<std::string>())) {
    if (MadeByASave(name) && !needed.contains(name)) folder.Remove(name);
  }
}

Draft::Draft(Folder folder)
    : folder_(std::move(folder)), id_(fmt::format("{}{:016x}", kFilePrefix, RandomId())) {}

Draft::~Draft() {
  marker_lock_.reset();
  if (keep_shards_) return;
  for (const std::string& name : folder_.List().value_or(std::vector<std::string>())) {
    if (name.starts_with(id_)) folder_.Remove(name);
  }
}

absl::Status Draft::Begin() {
  FARSTEP_RETURN_IF_ERROR(folder_.Lock());
  FARSTEP_ASSIGN_OR_RETURN(const bool occupied, HasManifest(folder_));
  if (occupied) {
    FARSTEP_ASSIGN_OR_RETURN(const Reader file, folder_.Read(kManifestName));
    Buffer buffer;
    FARSTEP_ASSIGN_OR_RETURN(const Bytes start,
                             file.Read(0, std::min(file.size(), std::ssize(kOpening)), buffer));
    if (AsText(start) != kOpening) {
      return BadFile("{} is not Farstep's, and would be overwritten; save to another folder",
                     Quoted(file.path()));
    }
  }
  FARSTEP_RETURN_IF_ERROR(folder_.Create(marker()).status());
  // The folder's lock may hold on this host alone. Each save locks its marker before it looks at
  // the others, so of two that overlap, at least one gives way.
  FARSTEP_ASSIGN_OR_RETURN(marker_lock_, LockNewFile(folder_, marker()));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder_.List());
  for (const std::string& name : names) {
    if (name != marker() && MadeByASave(name) && name.ends_with(".marker") &&
        IsLocked(folder_, name)) {
      return BadFile("another job is saving to {}; give each its own folder",
                     Quoted(folder_.path()));
    }
  }
  return absl::OkStatus();
}

std::string Draft::ShardName(int index) const {
  return fmt::format("{}.{:05}.safetensors", id_, index);
}

absl::Status Draft::Publish(const v1::Manifest& manifest) {
  FARSTEP_ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
  // Nothing is published that could not be loaded from here.
  FARSTEP_RETURN_IF_ERROR(Check(manifest));
  for (const v1::Shard& shard : manifest.shards()) {
    FARSTEP_RETURN_IF_ERROR(OpenShard(folder_, shard).status());
  }
  const std::string unpublished = id_ + ".manifest";
  FARSTEP_RETURN_IF_ERROR(folder_.Write(unpublished, AsBytes(text)));
  absl::Status status = folder_.Publish(unpublished, kManifestName);
  // If only the last sync has failed, either manifest may be the one that lasts.
  keep_shards_ = status.ok() || !folder_.Has(unpublished);
  if (status.ok()) Sweep(folder_, manifest);
  return status;
}

}  // namespace farstep::checkpoint
