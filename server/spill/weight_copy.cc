#include "server/spill/weight_copy.h"

#include <utility>

#include "checkpoint/shard.h"
#include "common/protocol/spill.h"
#include "kernels/cpu/kernels.h"

namespace farstep::server {
namespace {

// By then, writing it in vain has cost about as much as the read of the state that it may save.
constexpr int kMostChangesUnused = 4;

}  // namespace

void WeightCopy::Keep(Disk& disk) {
  changes_unused_ = 0;
  if (bytes() == 0 && elements_ > 0) extent_ = disk.Borrow(Disk::Align(elements_ * SizeOf(dtype_)));
}

void WeightCopy::Outdate() {
  checksum_.reset();
  if (bytes() > 0 && changes_unused_++ == kMostChangesUnused) Drop();
}

void WeightCopy::Drop() {
  checksum_.reset();
  extent_ = {};
}

std::span<std::byte> WeightCopy::PlaceIn(std::byte* buffer) const {
  static_assert(kSpillBufferBytes >= 2 * kChunkElements * SizeOf(kStateDtype));
  return std::span(buffer, kSpillBufferBytes).last(bytes());
}

void WeightCopy::Write(Disk& disk, std::byte* buffer, Disk::Done done) {
  const std::span<std::byte> place = PlaceIn(buffer);
  kernels::Narrow(reinterpret_cast<const float*>(buffer), elements_, dtype_, place.data());
  checksum_ = checkpoint::Checksum(place);
  disk.Write(extent_.offset(), place, std::move(done));
}

void WeightCopy::Read(Disk& disk, std::byte* buffer, Disk::Done done) const {
  disk.Read(extent_.offset(), PlaceIn(buffer), std::move(done));
}

absl::StatusOr<std::byte*> WeightCopy::Check(Disk& disk, std::byte* buffer) const {
  const std::span<std::byte> place = PlaceIn(buffer);
  if (checkpoint::Checksum(place) != checksum_) return disk.Corrupt(extent_.offset(), bytes());
  return place.data();
}

}  // namespace farstep::server
