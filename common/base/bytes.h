#ifndef FARSTEP_COMMON_BASE_BYTES_H_
#define FARSTEP_COMMON_BASE_BYTES_H_

#include <cstdint>
#include <string>

namespace farstep {

// A size for people to read: "512 B", "1.3 GiB".
std::string FormatBytes(int64_t bytes);
// For errors that compare sizes: "1.0 KiB (1024 bytes)".
std::string FormatExactly(int64_t bytes);

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_BYTES_H_
