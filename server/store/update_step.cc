#include "server/store/update_step.h"

namespace farstep::server {

bool UpdateStep::SameAs(const UpdateStep& other) const {
  // As bytes, which tell -0 from 0, and leave out no option that is added later.
  return count == other.count && options->SerializeAsString() == other.options->SerializeAsString();
}

kernels::RuleStep UpdateStep::ForKernel(const StateLayout& layout) const {
  return {.rule = layout.kernel(),
          .lr = options->lr(),
          .weight_decay = options->weight_decay(),
          .grad_scale = options->grad_scale(),
          .step = count,
          .beta1 = options->beta1(),
          .beta2 = options->beta2(),
          .eps = options->eps(),
          .decoupled = options->decoupled(),
          .momentum = options->momentum(),
          .dampening = options->dampening(),
          .nesterov = options->nesterov(),
          .lr_decay = options->lr_decay(),
          .fresh = count == 1,
          .average_decay = options->average_decay(),
          .key = key};
}

}  // namespace farstep::server
