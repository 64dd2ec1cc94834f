#include "client/device/staging_buffer.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"
#include "kernels/cpu/delta.h"
#include "kernels/cuda/quantize_tile.h"

namespace farstep::client {
namespace {

using kernels::kDeltaBlock;
using kernels::kTileBytes;
using kernels::Tile;
using Copies = std::vector<Device::Copy>;

// The largest table is Apply's: each span is guarded and written, and each delta checksummed again.
constexpr int64_t kMaxDeltas = StagingBuffer::kMaxBytes / (2 * StagingBuffer::kLeastPatch);
constexpr int64_t kMaxTiles =
    2 * (StagingBuffer::kMaxSpans + kMaxDeltas + StagingBuffer::kMaxBytes / kTileBytes) +
    StagingBuffer::kMaxBytes / (2 * kDeltaBlock);
static_assert(2 * StagingBuffer::kMaxSpans * sizeof(uint64_t) + kMaxTiles * sizeof(Tile) <=
              StagingBuffer::kTableBytes);

// A span's spec takes the place of so many sums.
constexpr size_t kSumsPerSpec = sizeof(kernels::QuantizeSpec) / sizeof(uint64_t);
static_assert(StagingBuffer::kMaxSpans * (sizeof(kernels::QuantizeSpec) + sizeof(Tile)) +
                  StagingBuffer::kMaxBytes /
                      kernels::QuantizedBytes(kernels::kQuantizeTileElements, 4) * sizeof(Tile) <=
              StagingBuffer::kTableBytes);

// What kernels are given: sums, and then each launch's tiles. It is filled on the host.
class Table {
 public:
  Table(std::byte* host, std::byte* device, size_t sums)
      : host_(host),
        device_(device),
        sums_(reinterpret_cast<uint64_t*>(host), sums),
        tiles_(reinterpret_cast<Tile*>(host + sums_.size_bytes())) {
    std::ranges::fill(sums_, 0);
  }

  std::span<uint64_t> sums() const { return sums_; }

  // `packed` is the span's place on the GPU, or null for a checksum.
  void AddSpan(std::span<std::byte> span, std::byte* packed, size_t sum,
               size_t tile_bytes = kTileBytes) {
    for (size_t done = 0; done < span.size(); done += tile_bytes) {
      tiles_[count_++] = {.tensor = span.data() + done,
                          .packed = packed != nullptr ? packed + done : nullptr,
                          .bytes = static_cast<uint32_t>(std::min(tile_bytes, span.size() - done)),
                          .first = static_cast<uint32_t>(done / sizeof(uint64_t)),
                          .sum = static_cast<uint32_t>(sum)};
    }
  }

  // `packed` is the delta's place on the GPU.
  void AddDelta(StagingBuffer::Target rest, std::byte* packed, size_t sum) {
    for (; !rest.bytes.empty(); rest.skip = 0) {
      const size_t bytes = std::min<size_t>(rest.bytes.size(), 2 * (kDeltaBlock - rest.skip));
      tiles_[count_++] = {.tensor = rest.bytes.data(),
                          .packed = packed,
                          .bytes = static_cast<uint32_t>(bytes),
                          .first = static_cast<uint32_t>(rest.skip),
                          .sum = static_cast<uint32_t>(sum)};
      const int64_t block = kernels::DeltaBytes(rest.delta, 1);
      rest.bytes = rest.bytes.subspan(bytes);
      rest.delta = rest.delta.subspan(block);
      packed += block;
    }
  }

  // `packed` is the quantized span's place on the GPU. Returns its bytes.
  int64_t AddQuantized(std::span<std::byte> span, std::byte* packed, size_t index,
                       const kernels::QuantizeSpec& spec) {
    std::memcpy(&sums_[index * kSumsPerSpec], &spec, sizeof(spec));
    const int64_t width = SizeOf(spec.dtype);
    const int64_t size = std::ssize(span) / width;
    for (int64_t done = 0; done < size; done += kernels::kQuantizeTileElements) {
      const int64_t length = std::min<int64_t>(kernels::kQuantizeTileElements, size - done);
      tiles_[count_++] = {.tensor = span.data() + done * width,
                          .packed = packed + kernels::QuantizedBytes(done, spec.bits),
                          .bytes = static_cast<uint32_t>(length * width),
                          .first = static_cast<uint32_t>(done),
                          .sum = static_cast<uint32_t>(index)};
    }
    return kernels::QuantizedBytes(size, spec.bits);
  }

  // Gives the kernel the tiles that were added since the last call.
  void EndLaunch(Device::Kernel kernel) {
    if (count_ > assigned_) launches_.push_back({kernel, assigned_, count_ - assigned_});
    assigned_ = count_;
  }

  // Queues the table's upload beside `uploads`, the launches, and the download of any checksums.
  absl::Status Start(Device::Stream& stream, Copies uploads = {}) const {
    uploads.push_back({device_, host_, sums_.size_bytes() + count_ * sizeof(Tile)});
    FARSTEP_RETURN_IF_ERROR(stream.Upload(uploads));
    auto* const tiles = reinterpret_cast<Tile*>(device_ + sums_.size_bytes());
    for (const auto& [kernel, first, count] : launches_) {
      FARSTEP_RETURN_IF_ERROR(
          stream.Launch(kernel, tiles + first, count, reinterpret_cast<uint64_t*>(device_)));
    }
    if (std::ranges::count(launches_, Device::Kernel::kChecksum, &Launch::kernel) == 0) {
      return absl::OkStatus();
    }
    return stream.Download({{{host_, device_, sums_.size_bytes()}}});
  }

 private:
  struct Launch {
    Device::Kernel kernel;
    int first;
    int count;
  };

  std::byte* const host_;
  std::byte* const device_;
  const std::span<uint64_t> sums_;
  Tile* const tiles_;
  int count_ = 0;
  int assigned_ = 0;
  std::vector<Launch> launches_;
};

// The copies from the parts, end to end, to the spans.
Copies Uploads(const StagingBuffer::Spans& spans, const ByteSpans& parts) {
  Copies copies;
  PartReader reader(parts);
  for (const std::span<std::byte> span : spans) {
    std::byte* to = span.data();
    reader.Take(std::ssize(span), [&](std::span<const std::byte> part) {
      copies.push_back({to, part.data(), part.size()});
      to += part.size();
    });
  }
  return copies;
}

Copies Downloads(const StagingBuffer::Spans& spans, const ByteSpans& parts) {
  Copies copies = Uploads(spans, parts);
  for (Device::Copy& copy : copies) copy = {const_cast<std::byte*>(copy.from), copy.to, copy.bytes};
  return copies;
}

}  // namespace

absl::Status StagingBuffer::Finish(absl::Status started) {
  // Also after a failure, since what was queued before it still uses the trainer's memory.
  started.Update(stream_->Synchronize());
  return started;
}

absl::StatusOr<std::span<std::byte>> StagingBuffer::StartGather(const Spans& spans,
                                                                const Specs& specs) {
  Table table(host_, device_, specs.size() * kSumsPerSpec);
  std::byte* packed = room_on_gpu();
  for (size_t i = 0; i < spans.size(); ++i) {
    if (specs.empty()) {
      table.AddSpan(spans[i], packed, /*sum=*/0);
      packed += spans[i].size();
    } else {
      packed += table.AddQuantized(spans[i], packed, i, specs[i]);
    }
  }
  table.EndLaunch(specs.empty() ? Device::Kernel::kPack : Device::Kernel::kQuantize);
  FARSTEP_RETURN_IF_ERROR(table.Start(*stream_));
  return std::span(room_on_gpu(), packed);
}

absl::StatusOr<std::span<std::byte>> StagingBuffer::Gather(const Spans& spans, const Specs& specs) {
  absl::StatusOr<std::span<std::byte>> gathered = StartGather(spans, specs);
  FARSTEP_RETURN_IF_ERROR(Finish(gathered.status()));
  return gathered;
}

absl::Status StagingBuffer::StartFetch(const Spans& spans, const ByteSpans& to,
                                       const Specs& specs) {
  if (specs.empty() && std::ssize(spans) <= kMaxDirectCopies) {
    return stream_->Download(Downloads(spans, to));
  }
  FARSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> gathered, StartGather(spans, specs));
  return stream_->Download(Downloads({gathered}, to));
}

absl::Status StagingBuffer::Fetch(const Spans& spans, const ByteSpans& to, const Specs& specs) {
  return Finish(StartFetch(spans, to, specs));
}

absl::Status StagingBuffer::Store(const Spans& spans, const ByteSpans& from) {
  if (std::ssize(spans) <= kMaxDirectCopies) return Finish(stream_->Upload(Uploads(spans, from)));
  std::vector<Target> targets;
  targets.reserve(spans.size());
  for (const std::span<std::byte> span : spans) targets.push_back({span});
  return Apply(targets, from).status();
}

absl::StatusOr<std::vector<StagingBuffer::Outcome>> StagingBuffer::Apply(
    std::span<const Target> targets, const ByteSpans& dense) {
  // A target's first sum starts at minus its expected checksum. So it ends at zero unless the span
  // was edited, and the kernels that write can tell without the host. Its second is for a delta.
  const size_t count = targets.size();
  Table table(host_, device_, 2 * count);
  for (size_t i = 0; i < count; ++i) {
    const std::optional<uint64_t>& expected = targets[i].expected;
    if (!expected) continue;
    table.sums()[i] = -*expected;
    table.AddSpan(targets[i].bytes, nullptr, i);
  }
  table.EndLaunch(Device::Kernel::kChecksum);

  std::byte* packed = room_on_gpu();
  for (size_t i = 0; i < count; ++i) {
    if (targets[i].delta.empty()) continue;
    table.AddDelta(targets[i], packed, i);
    packed += targets[i].delta.size();
  }
  table.EndLaunch(Device::Kernel::kPatch);
  ByteSpans sources = {room().first(packed - room_on_gpu())};
  sources.insert(sources.end(), dense.begin(), dense.end());

  for (size_t i = 0; i < count; ++i) {
    if (!targets[i].delta.empty()) continue;
    table.AddSpan(targets[i].bytes, packed, i);
    packed += targets[i].bytes.size();
  }
  table.EndLaunch(Device::Kernel::kUnpack);

  for (size_t i = 0; i < count; ++i) {
    if (!targets[i].delta.empty()) table.AddSpan(targets[i].bytes, nullptr, count + i);
  }
  table.EndLaunch(Device::Kernel::kChecksum);

  const Copies uploads = Uploads({std::span(room_on_gpu(), packed)}, sources);
  FARSTEP_RETURN_IF_ERROR(Finish(table.Start(*stream_, uploads)));
  std::vector<Outcome> outcomes(count);
  for (size_t i = 0; i < count; ++i) outcomes[i] = {table.sums()[i] == 0, table.sums()[count + i]};
  return outcomes;
}

absl::StatusOr<std::vector<uint64_t>> StagingBuffer::Checksums(const Spans& spans) {
  // More than a frame keeps the GPU busy with one block for each span, and that table is small.
  int64_t bytes = 0;
  for (const std::span<std::byte> span : spans) bytes += std::ssize(span);
  const bool whole = bytes > kMaxBytes || std::ssize(spans) > kMaxSpans;

  std::vector<uint64_t> checksums;
  checksums.reserve(spans.size());
  for (std::span rest(spans); !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), kMaxChecksums);
    Table table(host_, device_, count);
    for (size_t i = 0; i < count; ++i) {
      table.AddSpan(rest[i], nullptr, i, whole ? rest[i].size() : kTileBytes);
    }
    table.EndLaunch(Device::Kernel::kChecksum);
    FARSTEP_RETURN_IF_ERROR(Finish(table.Start(*stream_)));
    checksums.insert(checksums.end(), table.sums().begin(), table.sums().end());
    rest = rest.subspan(count);
  }
  return checksums;
}

}  // namespace farstep::client
