#include "client/device/payload.h"

#include <optional>
#include <utility>

#include "common/base/status.h"

namespace farstep::client {

StagedPayload::StagedPayload(StagingPool& pool, StagingBuffer& staging, StagingBuffer::Spans spans)
    : pool_(pool), staging_(staging), spans_(std::move(spans)) {
  for (const std::span<std::byte> span : spans_) size_ += std::ssize(span);
}

absl::StatusOr<bool> StagedPayload::CopyTo(const std::vector<std::span<std::byte>>& places) {
  const std::optional<ByteSpans> pinned = pool_.Pin(ByteSpans(places.begin(), places.end()));
  if (!pinned) return false;
  status_.Update(staging_.Fetch(spans_, *pinned));
  FARSTEP_RETURN_IF_ERROR(status_);
  return true;
}

absl::StatusOr<std::span<const std::byte>> StagedPayload::Stage() {
  const std::span<const std::byte> room = staging_.room().first(size_);
  if (!std::exchange(staged_, true)) status_.Update(staging_.Fetch(spans_, {room}));
  FARSTEP_RETURN_IF_ERROR(status_);
  return room;
}

absl::StatusOr<std::span<const std::byte>> StagedPayload::Gather() {
  const absl::StatusOr<std::span<std::byte>> gathered = staging_.Gather(spans_);
  status_.Update(gathered.status());
  FARSTEP_RETURN_IF_ERROR(status_);
  return *gathered;
}

}  // namespace farstep::client
