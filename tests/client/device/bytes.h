#ifndef FARSTEP_TESTS_CLIENT_DEVICE_BYTES_H_
#define FARSTEP_TESTS_CLIENT_DEVICE_BYTES_H_

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace farstep::client {

using Bytes = std::vector<std::byte>;

template <typename T>
Bytes BytesOf(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// Finite in every dtype, and different for each seed.
inline Bytes RandomBytes(int64_t bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(bytes / 8 + 1);
  // Bit 6 of a number's last byte is the highest of its exponent.
  for (uint64_t& word : words) word = random() & 0xBFBF'BFBF'BFBF'BFBF;
  Bytes values = BytesOf(words);
  values.resize(bytes);
  return values;
}

}  // namespace farstep::client

#endif  // FARSTEP_TESTS_CLIENT_DEVICE_BYTES_H_
