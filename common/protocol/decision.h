// The decision on a step: skip or apply, how far to clip, and the next loss scale.

#ifndef FARSTEP_COMMON_PROTOCOL_DECISION_H_
#define FARSTEP_COMMON_PROTOCOL_DECISION_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "farstep/types.h"
#include "farstep/v1/optimizer.pb.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep {

absl::Status CheckLossScale(const LossScale& scale);
absl::Status CheckProgress(const v1::Progress& progress);

struct StepRules {
  LossScale loss_scale;
  int64_t max_skips = 0;
  double max_grad_norm = 0;  // Zero: no clipping.
};

// Turns a draft into the record to commit. The draft has the progress before the step, and groups
// whose grad_scale only averages. `squares` has, for each of its tensors, the sum of squares of the
// summed gradient. The result does not depend on the order of the tensors.
v1::Outcome Decide(const StepRules& rules, std::span<const double> squares, v1::Record& record);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_DECISION_H_
