#ifndef FARSTEP_SERVER_STORE_PUBLISHED_CHUNK_H_
#define FARSTEP_SERVER_STORE_PUBLISHED_CHUNK_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/base/mutex.h"
#include "common/protocol/layout.h"

namespace farstep::server {

// The copies of one chunk's weights, or of its rounded average, that readers get. Each also has its
// delta from the version before it, if that is small. A view of memory that the store owns.
// Thread-safe. A reader holds its mutex only to copy, so it cannot hold up the next version.
class PublishedChunk {
 public:
  static constexpr int kCopies = 2;

  // A multiple of the cache line.
  static int64_t Bytes(int64_t size, Dtype dtype);

  PublishedChunk(int64_t size, Dtype dtype, std::byte* memory);

  // Replaces a copy. Editions are as in v1::PullReply, and `base` is the last one that was stored.
  void Store(int copy, uint64_t edition, uint64_t base, std::span<const std::byte> weights);

  // Appends the piece's weights, or its delta from the edition that the reader has `held`, and
  // returns the bytes of that delta. Nothing if no copy has the edition any more.
  std::optional<int64_t> Read(uint64_t edition, uint64_t held, const Piece& piece,
                              std::vector<std::byte>& to) const;

 private:
  struct Copy {
    std::byte* weights = nullptr;  // The delta follows them.
    uint64_t edition = 0;
    uint64_t base = 0;  // Zero without a delta.
    int64_t delta_bytes = 0;
  };

  const int64_t size_;
  const Dtype dtype_;
  mutable Mutex mutex_;
  std::array<Copy, kCopies> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_PUBLISHED_CHUNK_H_
