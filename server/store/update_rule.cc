#include "server/store/update_rule.h"

#include "kernels/cpu/kernels.h"

namespace farstep::server {
namespace {

// Adam and AdamW.
class AdamRule final : public UpdateRule {
 public:
  void Apply(const v1::Group& options, int64_t step, const UpdateSpans& spans) const override {
    kernels::AdamUpdate({.lr = options.lr(),
                         .beta1 = options.beta1(),
                         .beta2 = options.beta2(),
                         .eps = options.eps(),
                         .weight_decay = options.weight_decay(),
                         .decoupled = options.decoupled(),
                         .grad_scale = options.grad_scale(),
                         .step = step},
                        {.size = spans.size,
                         .gradient = spans.gradient,
                         .gradient_dtype = spans.gradient_dtype,
                         .master = spans.state[0],
                         .exp_avg = spans.state[1],
                         .exp_avg_sq = spans.state[2],
                         .weight = spans.weight,
                         .weight_dtype = spans.weight_dtype});
  }
};

// Never destroyed, since an embedded server's workers may outlive the process's statics.
template <typename Concrete>
const UpdateRule* InstanceOf() {
  static const auto* const kInstance = new Concrete();
  return kInstance;
}

}  // namespace

const UpdateRule* UpdateRuleOf(v1::Rule rule) {
  switch (rule) {
    case v1::RULE_ADAM:
      return InstanceOf<AdamRule>();
    default:
      return nullptr;
  }
}

}  // namespace farstep::server
