// A chunk's saved state, in another layout of the same update rule.

#ifndef FARSTEP_CHECKPOINT_CONVERT_H_
#define FARSTEP_CHECKPOINT_CONVERT_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "checkpoint/shard.h"
#include "common/protocol/state_layout.h"

namespace farstep::checkpoint {

// `state` is the FIELD_STATE of `size` elements. Moments are rounded to nearest. An average that
// `from` lacks starts as the masters.
std::vector<std::byte> Convert(Bytes state, int64_t size, const StateLayout& from,
                               const StateLayout& to);

// Passes the run on as it is if each range has the layout that is wanted for its tensor, and
// otherwise range by range, converted. Refuses a range of another rule.
using WantedLayout = std::function<absl::StatusOr<const StateLayout*>(uint32_t tensor)>;
absl::Status VisitConverted(const Run& run, Bytes bytes, const WantedLayout& wanted,
                            const Visit& visit);

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_CONVERT_H_
