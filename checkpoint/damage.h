// Tells a checkpoint that is damaged, and always will be, from one that cannot be read here and
// now. Both are UNKNOWN. The mark is lost by At() and on the wire, so only this process's own
// reading can mark a checkpoint as damaged.

#ifndef FARSTEP_CHECKPOINT_DAMAGE_H_
#define FARSTEP_CHECKPOINT_DAMAGE_H_

#include <utility>

#include "absl/strings/cord.h"
#include "common/base/status.h"

namespace farstep::checkpoint {

inline constexpr const char* kDamageMark = "farstep/damage";

// A file is missing, or has been read and does not hold what was saved.
template <typename... Args>
absl::Status Damaged(fmt::format_string<Args...> format, Args&&... args) {
  absl::Status status = BadFile(format, std::forward<Args>(args)...);
  status.SetPayload(kDamageMark, absl::Cord());
  return status;
}

inline bool IsDamage(const absl::Status& status) {
  return status.GetPayload(kDamageMark).has_value();
}

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_DAMAGE_H_
