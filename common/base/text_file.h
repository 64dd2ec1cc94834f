#ifndef FARSTEP_COMMON_BASE_TEXT_FILE_H_
#define FARSTEP_COMMON_BASE_TEXT_FILE_H_

#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

#include "common/base/status.h"

namespace farstep {

// Reads up to 1 MiB, without the byte order mark that an editor may have left. `what` names the
// kind of file in an error.
inline absl::StatusOr<std::string> ReadTextFile(const char* what, const std::string& path) {
  std::string text((1 << 20) + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  if (!file.eof()) {
    return Invalid("cannot read the {} {}: {}", what, Quoted(path),
                   file ? "it is larger than 1 MiB" : std::generic_category().message(errno));
  }
  text.resize(file.gcount());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_TEXT_FILE_H_
