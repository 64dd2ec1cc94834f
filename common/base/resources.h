// Threads and file descriptors, of which a process can run out. Either shortage is UNAVAILABLE, and
// names the limits to raise.

#ifndef FARSTEP_COMMON_BASE_RESOURCES_H_
#define FARSTEP_COMMON_BASE_RESOURCES_H_

#include <functional>

#include "absl/status/status.h"

namespace farstep {

// Runs `start`, and returns what std::thread throws in it as an error.
absl::Status StartThreads(const std::function<void()>& start);

// Whether the process could have this many more just now. For use before a library that would abort
// or hang without them.
absl::Status CheckSpareThreads(int count);
absl::Status CheckSpareDescriptors(int count);

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_RESOURCES_H_
