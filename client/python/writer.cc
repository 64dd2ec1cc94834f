#include "client/python/writer.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <functional>

#include "checkpoint/manifest.h"
#include "checkpoint/shard.h"
#include "client/base/proto_convert.h"
#include "client/python/calls.h"
#include "common/base/status.h"
#include "common/protocol/decision.h"
#include "common/protocol/layout.h"

namespace farstep::python {
namespace {

namespace nb = nanobind;

using Tensors = std::vector<std::tuple<std::string, std::vector<int64_t>, Dtype>>;

// A load must read a shard within its timeout, and refuses a header that no message could carry.
constexpr int64_t kShardBytes = 256 << 20;
constexpr int kShardRanges = 1 << 14;

absl::StatusOr<v1::Manifest> Plan(const Tensors& tensors, const Progress& progress) {
  v1::Manifest manifest;
  *manifest.mutable_progress() = client::ToWire(progress);
  FARSTEP_RETURN_IF_ERROR(CheckProgress(manifest.progress()));
  v1::Shard* shard = nullptr;
  for (const auto& [name, shape, dtype] : tensors) {
    const int id = manifest.tensors_size();
    v1::Tensor& tensor = *manifest.add_tensors();
    tensor.set_name(name);
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
    tensor.set_dtype(static_cast<v1::Dtype>(dtype));
    FARSTEP_ASSIGN_OR_RETURN(const int64_t elements, CountElements(tensor));
    for (int64_t chunk = 0; chunk < ChunkCount(elements); ++chunk) {
      if (shard == nullptr || shard->bytes() >= kShardBytes ||
          shard->ranges_size() == kShardRanges) {
        shard = manifest.add_shards();
      }
      checkpoint::AddChunk(id, LayoutOf(tensor), elements, chunk, *shard);
    }
  }
  manifest.set_format(checkpoint::FormatFor(manifest));
  return manifest;
}

// What `read` raises stays set, for Unlocked to throw.
absl::Status Fill(nb::handle read, const checkpoint::Run& run, std::span<std::byte> place) {
  const nb::gil_scoped_acquire lock;
  try {
    for (const v1::Range& range : run.ranges) {
      const auto state = nb::cast<nb::bytes>(read(range.tensor(), range.begin(), range.size()));
      const auto bytes = static_cast<size_t>(checkpoint::BytesOf(range));
      if (state.size() != bytes)
        return Invalid("a chunk has {} bytes, not {}", state.size(), bytes);
      std::memcpy(place.data(), state.data(), bytes);
      place = place.subspan(bytes);
    }
  } catch (nb::python_error& error) {
    error.restore();
    return absl::CancelledError("the state could not be read");
  }
  return absl::OkStatus();
}

absl::Status Write(const std::string& path, v1::Manifest manifest, nb::handle read) {
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Folder folder, checkpoint::Folder::Make(path));
  checkpoint::Draft draft(std::move(folder));
  FARSTEP_RETURN_IF_ERROR(draft.Begin());
  for (int index = 0; index < manifest.shards_size(); ++index) {
    v1::Shard& shard = *manifest.mutable_shards(index);
    shard.set_file(draft.ShardName(index));
    const std::string header = checkpoint::LayOut(manifest, shard);
    FARSTEP_RETURN_IF_ERROR(
        checkpoint::WriteShard(draft.folder(), header, std::bind_front(Fill, read), shard));
  }
  return draft.Publish(manifest);
}

}  // namespace

void BindWriter(nb::module_& module) {
  module.def("write_checkpoint",
             [](const nb::bytes& folder, const Tensors& tensors, const Progress& progress,
                const nb::bytes& state, nb::handle read) {
               v1::Manifest manifest = Unlocked([&] { return Plan(tensors, progress); });
               manifest.add_rank_states(state.c_str(), state.size());
               const std::string path(folder.c_str(), folder.size());
               Unlocked([&] { return Write(path, std::move(manifest), read); });
             });
}

}  // namespace farstep::python
