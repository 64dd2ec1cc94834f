#ifndef FARSTEP_CLIENT_DEVICE_SLOT_H_
#define FARSTEP_CLIENT_DEVICE_SLOT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "client/device/device.h"
#include "common/limits.h"

namespace farstep::client {

// Room for one frame on the host and on the GPU, and the side stream that moves it between them.
// However a call ends, the stream is idle by then. Not thread-safe.
class Slot {
 public:
  using Spans = std::vector<std::span<std::byte>>;

  // A checked delta that lies in one of the slot's places, and the weights on the GPU that it
  // changes. The first of those is weight `skip` of its first block.
  struct Patch {
    std::span<std::byte> delta;
    std::span<std::byte> weights;
    int64_t skip = 0;
  };

  // A call takes from one to this many spans, none empty, and at most this many bytes in all.
  static constexpr int64_t kMaxSpans = kMaxPiecesPerFrame;
  static constexpr int64_t kMaxBytes = 2 << 20;
  // So few spans are copied one by one, which leaves the GPU's cores to the trainer.
  static constexpr int64_t kMaxDirectCopies = 8;

  // So that a frame's blocks fit in the table, even if each patch straddles two.
  static constexpr int64_t kLeastPatch = 1024;
  static_assert(kMaxBytes / 2 / kernels::kDeltaBlock + kMaxBytes / kLeastPatch <= kMaxSpans);

  // Both sides hold a table of tiles and then the packed spans, each aligned for the widest load.
  static constexpr int64_t kTableBytes =
      (kMaxSpans + kMaxBytes / kernels::kTileBytes) * sizeof(kernels::Tile);
  static constexpr int64_t kBytes = kTableBytes + kMaxBytes + kMaxSpans * sizeof(kernels::Quad);

  // `host` and `device` have kBytes each, and outlive the slot.
  Slot(std::byte* host, std::byte* device, std::unique_ptr<Device::Stream> stream)
      : host_(host), device_(device), stream_(std::move(stream)) {}

  // Where the slot keeps these spans of the GPU's on the host. A span's place depends only on the
  // sizes of those before it.
  Spans PlacesOf(const Spans& spans) const;
  // Copies the spans to their places.
  absl::Status Fetch(const Spans& spans);
  // Copies their places to the spans.
  absl::Status Store(const Spans& spans);
  // Lays the spans end to end on the GPU, and returns that memory.
  absl::StatusOr<std::span<std::byte>> Gather(const Spans& spans);
  // The patches are in the order of their places, and each has at least kLeastPatch weights.
  absl::Status Apply(std::span<const Patch> patches);
  // Each span's kernels::Checksum, computed on the GPU. The places keep their contents.
  absl::StatusOr<std::vector<uint64_t>> Checksums(const Spans& spans);

 private:
  struct Table {
    std::span<kernels::Tile> tiles;  // On the host.
    int64_t packed_bytes = 0;
  };

  Table Tabulate(const Spans& spans, bool padded = true);
  absl::Status Launch(Device::Kernel kernel, const Table& table);
  absl::Status StartFetch(const Spans& spans);
  absl::Status StartStore(const Spans& spans);
  absl::Status Finish(absl::Status started);

  std::byte* const host_;
  std::byte* const device_;
  const std::unique_ptr<Device::Stream> stream_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_SLOT_H_
