#include "client/device/payload.h"

#include <optional>
#include <utility>

#include "common/base/status.h"

namespace farstep::client {

StagedPayload::StagedPayload(StagingPool& pool, StagingBuffer& staging, StagingBuffer::Spans spans,
                             StagingBuffer::Specs specs)
    : pool_(pool), staging_(staging), spans_(std::move(spans)), specs_(std::move(specs)) {
  for (size_t i = 0; i < spans_.size(); ++i) {
    const int64_t bytes = std::ssize(spans_[i]);
    size_ += specs_.empty()
                 ? bytes
                 : kernels::QuantizedBytes(bytes / SizeOf(specs_[i].dtype), specs_[i].bits);
  }
}

absl::StatusOr<bool> StagedPayload::CopyTo(const std::vector<std::span<std::byte>>& places) {
  const std::optional<ByteSpans> pinned = pool_.Pin(ByteSpans(places.begin(), places.end()));
  if (!pinned) return false;
  status_.Update(staging_.Fetch(spans_, *pinned, specs_));
  FARSTEP_RETURN_IF_ERROR(status_);
  return true;
}

absl::StatusOr<std::span<const std::byte>> StagedPayload::Stage() {
  const std::span<const std::byte> room = staging_.room().first(size_);
  if (!std::exchange(staged_, true)) status_.Update(staging_.Fetch(spans_, {room}, specs_));
  FARSTEP_RETURN_IF_ERROR(status_);
  return room;
}

absl::StatusOr<std::span<const std::byte>> StagedPayload::Gather() {
  const absl::StatusOr<std::span<std::byte>> gathered = staging_.Gather(spans_, specs_);
  status_.Update(gathered.status());
  FARSTEP_RETURN_IF_ERROR(status_);
  return *gathered;
}

}  // namespace farstep::client
