#include "server/store/update_rule.h"

#include "kernels/cpu/kernels.h"

namespace farstep::server {
namespace {

// Adam and AdamW.
class AdamRule final : public UpdateRule {
 public:
  void Apply(const v1::Group& options, int64_t step, const UpdateSpans& spans) const override {
    kernels::AdamUpdate(StepOf(options, step), SpansOf(spans));
  }
  void ComputeWeights(const v1::Group& options, int64_t step,
                      const UpdateSpans& spans) const override {
    kernels::AdamWeights(StepOf(options, step), SpansOf(spans));
  }

 private:
  static kernels::AdamStep StepOf(const v1::Group& options, int64_t step) {
    return {.lr = options.lr(),
            .beta1 = options.beta1(),
            .beta2 = options.beta2(),
            .eps = options.eps(),
            .weight_decay = options.weight_decay(),
            .decoupled = options.decoupled(),
            .grad_scale = options.grad_scale(),
            .step = step};
  }
  static kernels::AdamSpans SpansOf(const UpdateSpans& spans) {
    return {.size = spans.size,
            .gradient = spans.gradient,
            .gradient_dtype = spans.gradient_dtype,
            .master = spans.state[0],
            .exp_avg = spans.state[1],
            .exp_avg_sq = spans.state[2],
            .weight = spans.weight,
            .weight_dtype = spans.weight_dtype};
  }
};

// Never destroyed, since an embedded server's workers may outlive the process's statics.
template <typename Concrete>
const UpdateRule* InstanceOf() {
  static const auto* const kInstance = new Concrete();
  return kInstance;
}

}  // namespace

bool UpdateStep::SameAs(const UpdateStep& other) const {
  // As bytes, which tell -0 from 0, and leave out no option that is added later.
  return count == other.count && options->SerializeAsString() == other.options->SerializeAsString();
}

const UpdateRule* UpdateRuleOf(v1::Rule rule) {
  switch (rule) {
    case v1::RULE_ADAM:
      return InstanceOf<AdamRule>();
    default:
      return nullptr;
  }
}

}  // namespace farstep::server
