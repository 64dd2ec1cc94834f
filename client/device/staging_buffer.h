#ifndef FARSTEP_CLIENT_DEVICE_STAGING_BUFFER_H_
#define FARSTEP_CLIENT_DEVICE_STAGING_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "client/device/device.h"
#include "common/base/byte_spans.h"
#include "common/protocol/limits.h"
#include "kernels/quantize.h"

namespace farstep::client {

// Room for one frame on the host and on the GPU, and the side stream that moves it. A call waits
// for the stream once, and however it ends, the stream is idle by then. Not thread-safe.
//
// Spans on the GPU are not empty, and each lies in one allocation. Their bytes lie end to end on
// the host: in room(), or in at most kMaxDirectCopies parts that are pinned.
class StagingBuffer {
 public:
  using Spans = std::vector<std::span<std::byte>>;
  // None, or one for each span. Its quantized form then takes its place, also in the limits below.
  using Specs = std::vector<kernels::QuantizeSpec>;

  // A span of the GPU's that Apply changes.
  struct Target {
    std::span<std::byte> bytes;
    // If set, the span is left alone unless this is its kernels::Checksum.
    std::optional<uint64_t> expected;
    // Empty, or a checked delta in room() for at least kLeastPatch weights. The first of those is
    // weight `skip` of its first block.
    std::span<const std::byte> delta;
    int64_t skip = 0;
  };
  struct Outcome {
    bool written = true;
    uint64_t checksum = 0;  // Of the new weights, if they came from a delta.
  };

  // A frame has from one to this many spans, and at most this many bytes in all.
  static constexpr int64_t kMaxSpans = kMaxPiecesPerFrame;
  static constexpr int64_t kMaxBytes = 2 << 20;
  // So few copies need no kernel, which leaves the GPU's cores to the trainer.
  static constexpr int kMaxDirectCopies = 8;
  // So that a frame's blocks fit in the table, even if each delta straddles two.
  static constexpr int64_t kLeastPatch = 1024;

  // Both sides hold the kernels' table of sums and tiles, and then the room.
  static constexpr int64_t kTableBytes = 512 << 10;
  static constexpr int64_t kBytes = kTableBytes + kMaxBytes;
  // The spans for which Checksums launches and waits once.
  static constexpr int64_t kMaxChecksums = kBytes / (sizeof(uint64_t) + sizeof(kernels::Tile));

  // `host` and `device` have kBytes each, and outlive the buffer.
  StagingBuffer(std::byte* host, std::byte* device, std::unique_ptr<Device::Stream> stream)
      : host_(host), device_(device), stream_(std::move(stream)) {}

  std::span<std::byte> room() const { return {host_ + kTableBytes, kMaxBytes}; }

  absl::Status Fetch(const Spans& spans, const ByteSpans& to, const Specs& specs = {});
  absl::Status Store(const Spans& spans, const ByteSpans& from);
  // Lays the spans end to end on the GPU, and returns that memory.
  absl::StatusOr<std::span<std::byte>> Gather(const Spans& spans, const Specs& specs = {});
  // The deltas lie end to end from the start of room(), and `dense` has the other targets' bytes.
  absl::StatusOr<std::vector<Outcome>> Apply(std::span<const Target> targets,
                                             const ByteSpans& dense);
  // Each span's kernels::Checksum. It takes any number of chunks, and overwrites room().
  absl::StatusOr<std::vector<uint64_t>> Checksums(const Spans& spans);

 private:
  std::byte* room_on_gpu() const { return device_ + kTableBytes; }
  // Returns where the spans will lie.
  absl::StatusOr<std::span<std::byte>> StartGather(const Spans& spans, const Specs& specs);
  absl::Status StartFetch(const Spans& spans, const ByteSpans& to, const Specs& specs);
  absl::Status Finish(absl::Status started);

  std::byte* const host_;
  std::byte* const device_;
  const std::unique_ptr<Device::Stream> stream_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_STAGING_BUFFER_H_
