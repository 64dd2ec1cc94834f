#ifndef FARSTEP_COMMON_BASE_RANDOM_H_
#define FARSTEP_COMMON_BASE_RANDOM_H_

#include <cstdint>
#include <limits>
#include <random>
#include <string>

namespace farstep {

// An identifier that is not zero and that no seed of the program's determines.
inline uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1, std::numeric_limits<uint64_t>::max())(device);
}

// A secret, from the same source.
inline std::string RandomKey(size_t size) {
  std::random_device device;
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(device());
  return bytes;
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_RANDOM_H_
