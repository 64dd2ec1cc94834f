#include "client/device/slot.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cpu/delta.h"

namespace farstep::client {
namespace {

using kernels::kDeltaBlock;
using kernels::kTileBytes;
using kernels::Quad;
using kernels::Tile;

static_assert(Slot::kTableBytes % sizeof(Quad) == 0 && Slot::kBytes % sizeof(Quad) == 0);

size_t Padded(size_t bytes) { return (bytes + sizeof(Quad) - 1) / sizeof(Quad) * sizeof(Quad); }

}  // namespace

Slot::Spans Slot::PlacesOf(const Spans& spans) const {
  Spans places;
  places.reserve(spans.size());
  std::byte* next = host_ + kTableBytes;
  for (const auto& span : spans) {
    places.emplace_back(next, span.size());
    next += Padded(span.size());
  }
  return places;
}

Slot::Table Slot::Tabulate(const Spans& spans, bool padded) {
  auto* const tiles = reinterpret_cast<Tile*>(host_);
  size_t count = 0;
  size_t packed = 0;
  for (const auto& span : spans) {
    for (size_t done = 0; done < span.size(); done += kTileBytes) {
      tiles[count++] = {
          .tensor = span.data() + done,
          .packed = device_ + kTableBytes + packed + done,
          .bytes = static_cast<uint32_t>(std::min<size_t>(kTileBytes, span.size() - done)),
          .first = static_cast<uint32_t>(done / sizeof(uint64_t))};
    }
    packed += padded ? Padded(span.size()) : span.size();
  }
  return {{tiles, count}, static_cast<int64_t>(packed)};
}

absl::Status Slot::Launch(Device::Kernel kernel, const Table& table) {
  FARSTEP_RETURN_IF_ERROR(stream_->Upload(device_, host_, table.tiles.size_bytes()));
  return stream_->Launch(kernel, reinterpret_cast<Tile*>(device_), std::ssize(table.tiles));
}

absl::Status Slot::Finish(absl::Status started) {
  // Also after a failure, since what was queued before it still uses the trainer's memory.
  started.Update(stream_->Synchronize());
  return started;
}

absl::Status Slot::StartFetch(const Spans& spans) {
  if (std::ssize(spans) > kMaxDirectCopies) {
    const Table table = Tabulate(spans);
    FARSTEP_RETURN_IF_ERROR(Launch(Device::Kernel::kPack, table));
    return stream_->Download(host_ + kTableBytes, device_ + kTableBytes, table.packed_bytes);
  }
  const Spans places = PlacesOf(spans);
  for (size_t i = 0; i < spans.size(); ++i) {
    FARSTEP_RETURN_IF_ERROR(stream_->Download(places[i].data(), spans[i].data(), spans[i].size()));
  }
  return absl::OkStatus();
}

absl::Status Slot::StartStore(const Spans& spans) {
  if (std::ssize(spans) > kMaxDirectCopies) {
    const Table table = Tabulate(spans);
    FARSTEP_RETURN_IF_ERROR(
        stream_->Upload(device_ + kTableBytes, host_ + kTableBytes, table.packed_bytes));
    return Launch(Device::Kernel::kUnpack, table);
  }
  const Spans places = PlacesOf(spans);
  for (size_t i = 0; i < spans.size(); ++i) {
    FARSTEP_RETURN_IF_ERROR(stream_->Upload(spans[i].data(), places[i].data(), spans[i].size()));
  }
  return absl::OkStatus();
}

absl::Status Slot::Fetch(const Spans& spans) { return Finish(StartFetch(spans)); }
absl::Status Slot::Store(const Spans& spans) { return Finish(StartStore(spans)); }

absl::StatusOr<std::span<std::byte>> Slot::Gather(const Spans& spans) {
  const Table table = Tabulate(spans, /*padded=*/false);
  FARSTEP_RETURN_IF_ERROR(Finish(Launch(Device::Kernel::kPack, table)));
  return std::span(device_ + kTableBytes, table.packed_bytes);
}

absl::Status Slot::Apply(std::span<const Patch> patches) {
  const auto on_device = [&](const std::byte* place) { return device_ + (place - host_); };
  auto* const tiles = reinterpret_cast<Tile*>(host_);
  size_t count = 0;
  for (Patch rest : patches) {
    for (; !rest.weights.empty(); rest.skip = 0) {
      const size_t bytes = std::min<size_t>(rest.weights.size(), 2 * (kDeltaBlock - rest.skip));
      tiles[count++] = {.tensor = rest.weights.data(),
                        .packed = on_device(rest.delta.data()),
                        .bytes = static_cast<uint32_t>(bytes),
                        .first = static_cast<uint32_t>(rest.skip)};
      rest.weights = rest.weights.subspan(bytes);
      rest.delta = rest.delta.subspan(kernels::DeltaBytes(rest.delta, 1));
    }
  }
  const std::byte* begin = patches.front().delta.data();
  const std::byte* end = patches.back().delta.data() + patches.back().delta.size();
  absl::Status status = stream_->Upload(on_device(begin), begin, end - begin);
  if (status.ok()) status = Launch(Device::Kernel::kPatch, {{tiles, count}});
  return Finish(status);
}

absl::StatusOr<std::vector<uint64_t>> Slot::Checksums(const Spans& spans) {
  const Table table = Tabulate(spans);
  absl::Status status = Launch(Device::Kernel::kChecksum, table);
  if (status.ok()) status = stream_->Download(host_, device_, table.tiles.size_bytes());
  FARSTEP_RETURN_IF_ERROR(Finish(status));
  std::vector<uint64_t> checksums;
  checksums.reserve(spans.size());
  for (const Tile& tile : table.tiles) {
    if (tile.first == 0) checksums.push_back(0);
    checksums.back() += tile.checksum;
  }
  return checksums;
}

}  // namespace farstep::client
