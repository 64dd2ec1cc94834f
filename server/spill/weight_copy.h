#ifndef FARSTEP_SERVER_SPILL_WEIGHT_COPY_H_
#define FARSTEP_SERVER_SPILL_WEIGHT_COPY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "farstep/dtype.h"
#include "server/spill/disk.h"

namespace farstep::server {

// A spilled chunk's rounded masters, on the disk beside its state. A streaming trainer pulls the
// weights while the slot holds a gradient, and each such pull would otherwise read the whole state.
// It is only a cache, in space that the disk can ask back.
//
// It passes through the end of a pool's `buffer`, which is clear of the masters at the start.
// Not thread-safe.
class WeightCopy {
 public:
  // Of a chunk that has no weights.
  WeightCopy() = default;
  WeightCopy(int64_t elements, Dtype dtype) : elements_(elements), dtype_(dtype) {}

  // On the disk. Zero if it has no space there.
  int64_t bytes() const { return extent_.bytes(); }
  // Whether the disk has the weights of the present masters.
  bool current() const { return checksum_.has_value(); }

  // A pull needs it, so it takes space if there is some to spare. Waits for the file system.
  void Keep(Disk& disk);
  // The masters have changed. It gives up its space if no pull has needed it for some time.
  void Outdate();
  void Drop();

  // Rounds the masters in `buffer`, and starts to write them. Needs space.
  void Write(Disk& disk, std::byte* buffer, Disk::Done done);
  // These two need it to be current. The second returns the weights that the first has read.
  void Read(Disk& disk, std::byte* buffer, Disk::Done done) const;
  absl::StatusOr<std::byte*> Check(Disk& disk, std::byte* buffer) const;

 private:
  std::span<std::byte> PlaceIn(std::byte* buffer) const;

  int64_t elements_ = 0;
  Dtype dtype_ = Dtype::kBf16;
  int changes_unused_ = 0;
  Disk::Extent extent_;
  std::optional<uint64_t> checksum_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SPILL_WEIGHT_COPY_H_
