// Bytes that lie in several places, as a network delivers them or as many tensors hold them.

#ifndef FARSTEP_COMMON_BASE_BYTE_SPANS_H_
#define FARSTEP_COMMON_BASE_BYTE_SPANS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "absl/status/status.h"

namespace farstep {

// A view. Parts may be unaligned, and may split an element.
using ByteSpans = std::vector<std::span<const std::byte>>;

inline int64_t SizeOf(const ByteSpans& parts) {
  int64_t size = 0;
  for (const auto& part : parts) size += std::ssize(part);
  return size;
}

// Reads parts from front to back. Callers must not ask for more than remains.
class PartReader {
 public:
  explicit PartReader(const ByteSpans& parts) : parts_(parts), remaining_(SizeOf(parts)) {}

  int64_t remaining() const { return remaining_; }

  // Passes the next `size` bytes to visit(span), in as few spans as they lie in.
  template <typename Visit>
  void Take(int64_t size, Visit visit) {
    remaining_ -= size;
    while (size > 0) {
      while (current_.empty()) current_ = parts_[next_++];
      const size_t length = std::min<size_t>(size, current_.size());
      visit(current_.first(length));
      current_ = current_.subspan(length);
      size -= static_cast<int64_t>(length);
    }
  }

  void CopyTo(void* destination, int64_t size) {
    auto* to = static_cast<std::byte*>(destination);
    Take(size, [&](std::span<const std::byte> part) {
      std::memcpy(to, part.data(), part.size());
      to += part.size();
    });
  }

  // The next `size` bytes, without consuming them, if they lie in one part. Otherwise null.
  const std::byte* Peek(int64_t size) {
    while (current_.empty() && next_ < parts_.size()) current_ = parts_[next_++];
    return std::ssize(current_) >= size ? current_.data() : nullptr;
  }

  void Skip(int64_t size) {
    Take(size, [](std::span<const std::byte>) {});
  }

 private:
  const ByteSpans& parts_;
  size_t next_ = 0;
  std::span<const std::byte> current_;
  int64_t remaining_;
};

inline absl::Status CopyExactly(const ByteSpans& parts, std::span<std::byte> to) {
  PartReader reader(parts);
  if (reader.remaining() != std::ssize(to)) {
    return absl::InvalidArgumentError("the chunks are not of the sizes that were expected");
  }
  reader.CopyTo(to.data(), std::ssize(to));
  return absl::OkStatus();
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_BYTE_SPANS_H_
