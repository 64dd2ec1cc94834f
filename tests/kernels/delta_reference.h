// The format of kernels/delta.h, read one weight at a time and with no code in common.

#ifndef FARSTEP_TESTS_KERNELS_DELTA_REFERENCE_H_
#define FARSTEP_TESTS_KERNELS_DELTA_REFERENCE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace farstep::kernels {

// Takes a sparse block, whose header is there, off the front. False if it is malformed.
inline bool ReadSparseBlock(std::span<const std::byte>& bytes, uint16_t* differences) {
  const auto pair = [&](size_t index) {
    return static_cast<unsigned>(bytes[2 * index]) +
           256 * static_cast<unsigned>(bytes[2 * index + 1]);
  };
  const size_t changed = pair(0) - 32768;
  const size_t escapes = pair(1);
  const size_t first_escape = 2 + changed + changed % 2;
  const size_t size = 2 * (first_escape + escapes + escapes % 2);
  if (changed == 0 || size > bytes.size()) return false;
  size_t escapes_read = 0;
  for (size_t i = 0; i < changed; ++i) {
    const unsigned weight = pair(2 + i) >> 4;
    if (i > 0 && weight <= pair(1 + i) >> 4) return false;
    unsigned value = pair(2 + i) & 15;
    if (value == 0) {
      if (escapes_read == escapes) return false;
      value = pair(first_escape + escapes_read++);
    } else if (value >= 8) {
      value -= 16;
    }
    differences[weight] = value;
  }
  bytes = bytes.subspan(size);
  return escapes_read == escapes;
}

// The differences of all the blocks' weights, or nothing if the bytes are not so many blocks.
inline std::optional<std::vector<uint16_t>> ReadDifferences(std::span<const std::byte> bytes,
                                                            int64_t blocks) {
  const auto byte = [&](size_t at) { return static_cast<unsigned>(bytes[at]); };
  const auto pair = [&](size_t at) { return byte(at) | byte(at + 1) << 8; };
  const auto padded = [](size_t size) { return (size + 3) / 4 * 4; };
  std::vector<uint16_t> differences(4096 * blocks);
  for (int64_t block = 0; block < blocks; ++block) {
    if (bytes.size() < 4) return std::nullopt;
    if (pair(0) >= 32768) {
      if (!ReadSparseBlock(bytes, &differences[4096 * block])) return std::nullopt;
      continue;
    }
    const size_t changed = pair(0);
    const size_t escapes = pair(2);
    const size_t code_bytes = padded((changed + 1) / 2);
    const size_t size = changed == 0 ? 4 : 516 + code_bytes + padded(2 * escapes);
    if (size > bytes.size()) return std::nullopt;
    const auto code = [&](size_t index) { return byte(516 + index / 2) >> index % 2 * 4 & 15; };
    size_t codes_read = 0;
    size_t escapes_read = 0;
    for (size_t weight = 0; changed > 0 && weight < 4096; ++weight) {
      if ((byte(4 + weight / 8) >> weight % 8 & 1) == 0) continue;
      if (codes_read == changed) return std::nullopt;
      unsigned value = code(codes_read++);
      if (value == 0) {
        if (escapes_read == escapes) return std::nullopt;
        value = pair(516 + code_bytes + 2 * escapes_read++);
      } else if (value >= 8) {
        value -= 16;
      }
      differences[4096 * block + weight] = value;
    }
    // A zero in the padding counts as an escape that no weight uses.
    for (size_t i = changed; i < 2 * code_bytes; ++i) escapes_read += code(i) == 0 ? 1 : 0;
    if (codes_read != changed || escapes_read != escapes || escapes > changed) return std::nullopt;
    bytes = bytes.subspan(size);
  }
  return bytes.empty() ? std::optional(differences) : std::nullopt;
}

}  // namespace farstep::kernels

#endif  // FARSTEP_TESTS_KERNELS_DELTA_REFERENCE_H_
