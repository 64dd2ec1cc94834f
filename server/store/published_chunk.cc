#include "server/store/published_chunk.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/delta.h"
#include "kernels/cpu/kernels.h"
#include "server/store/delta_of_piece.h"

namespace farstep::server {
namespace {

// A larger delta would save too little to be worth its memory.
int64_t DeltaRoom(int64_t size, Dtype dtype) { return dtype == Dtype::kFp32 ? 0 : size / 2; }

}  // namespace

int64_t PublishedChunk::Bytes(int64_t size, Dtype dtype) {
  return kCopies * ((size * SizeOf(dtype) + DeltaRoom(size, dtype) + 63) / 64 * 64);
}

PublishedChunk::PublishedChunk(int64_t size, Dtype dtype, std::byte* memory)
    : size_(size), dtype_(dtype) {
  for (int i = 0; i < kCopies; ++i) copies_[i].weights = memory + i * Bytes(size, dtype) / kCopies;
}

void PublishedChunk::Store(int copy, uint64_t edition, uint64_t base,
                           std::span<const std::byte> weights) {
  thread_local std::vector<std::byte> delta(kernels::MostDeltaBytes(kChunkElements));
  const MutexLock lock(mutex_);
  const auto* before = std::ranges::find(copies_, base, &Copy::edition);
  Copy next{copies_[copy].weights, edition};
  if (base != 0 && before != copies_.end() && DeltaRoom(size_, dtype_) > 0) {
    const int64_t bytes = kernels::EncodeDelta(reinterpret_cast<const uint16_t*>(before->weights),
                                               reinterpret_cast<const uint16_t*>(weights.data()),
                                               size_, delta.data());
    if (bytes <= DeltaRoom(size_, dtype_)) {
      next.base = base;
      next.delta_bytes = bytes;
      std::memcpy(next.weights + weights.size(), delta.data(), bytes);
    }
  }
  kernels::StreamCopy(weights.data(), std::ssize(weights), next.weights);
  copies_[copy] = next;
}

std::optional<int64_t> PublishedChunk::Read(uint64_t edition, uint64_t held, const Piece& piece,
                                            std::vector<std::byte>& to) const {
  // A block of zeros changes nothing.
  static constexpr std::array<std::byte,
                              sizeof(kernels::DeltaHeader) * kernels::DeltaBlocks(kChunkElements)>
      kUnchanged{};
  const MutexLock lock(mutex_);
  const auto* copy = std::ranges::find(copies_, edition, &Copy::edition);
  if (copy == copies_.end()) return std::nullopt;
  const int64_t width = SizeOf(dtype_);
  kernels::Delta delta;
  if (held == edition && dtype_ != Dtype::kFp32) {
    delta = DeltaOfPiece(kUnchanged, piece);
  } else if (held != 0 && held == copy->base) {
    delta = DeltaOfPiece(kernels::Delta(copy->weights + size_ * width, copy->delta_bytes), piece);
  }
  to.insert(to.end(), delta.begin(), delta.end());
  if (!delta.empty()) return std::ssize(delta);
  piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) {
    to.insert(to.end(), copy->weights + offset * width, copy->weights + (offset + run) * width);
  });
  return 0;
}

}  // namespace farstep::server
