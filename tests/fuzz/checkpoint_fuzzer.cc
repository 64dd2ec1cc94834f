// The input as a safetensors file, and as a manifest beside the shards of the tests' checkpoint.
// Its checksum is mended first, or no change to a manifest would get past that.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shard.h"
#include "common/base/status.h"

namespace farstep::checkpoint {
namespace {

void TryAsSafetensors(std::string_view input) {
  Handle handle(memfd_create("input", 0), "input");
  if (write(handle.get(), input.data(), input.size()) != std::ssize(input)) std::abort();
  const Reader file(std::move(handle), std::ssize(input));
  Buffer buffer;
  for (const Entry& entry : ReadHeader(file).value_or(std::vector<Entry>())) {
    if (!file.Read(entry.offset, entry.bytes, buffer).ok()) std::abort();
  }
}

void TryAsManifest(std::string_view input) {
  static const Folder kFixture = Folder::Open("tests/data/format-1").value();
  DecodeManifest(input).IgnoreError();
  const std::string_view rest = input.substr(input.find(',') + 1);
  const absl::StatusOr<v1::Manifest> manifest = DecodeManifest(
      fmt::format(R"({{"farstep_xxh3":"{:016x}",{})", Checksum(AsBytes(rest)), rest));
  if (!manifest.ok()) return;
  for (const v1::Shard& shard : manifest->shards()) {
    ReadShard(kFixture, shard, [&](const Run& run, Bytes bytes) {
      if (std::ssize(bytes) != run.bytes ||
          std::cmp_greater_equal(run.ranges[0].tensor(), manifest->tensors_size())) {
        std::abort();
      }
      return absl::OkStatus();
    }).IgnoreError();
  }
}

}  // namespace
}  // namespace farstep::checkpoint

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  farstep::checkpoint::TryAsSafetensors(input);
  farstep::checkpoint::TryAsManifest(input);
  return 0;
}
