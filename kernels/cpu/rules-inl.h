// Each update rule's arithmetic on one vector. update.h has the formulas.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_RULES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_RULES_INL_H_
#undef FARSTEP_KERNELS_CPU_RULES_INL_H_
#else
#define FARSTEP_KERNELS_CPU_RULES_INL_H_
#endif

#include "hwy/highway.h"
#include "kernels/cpu/adam-inl.h"
#include "kernels/cpu/update.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

// torch.lerp, which starts from the nearer end so that both ends are exact.
class Lerp {
 public:
  // `kept` is the share of the old value.
  explicit Lerp(double kept)
      : from_new_(kept <= 0.5), weight_(static_cast<float>(from_new_ ? -kept : 1 - kept)) {}

  HWY_INLINE Floats operator()(Floats old_value, Floats new_value) const {
    return hn::MulAdd(hn::Set(kF32, weight_), hn::Sub(new_value, old_value),
                      from_new_ ? new_value : old_value);
  }

 private:
  bool from_new_;
  float weight_;
};

inline AdamStep AsAdam(const RuleStep& step, bool decoupled) {
  return {.lr = step.lr,
          .beta1 = step.beta1,
          .beta2 = step.beta2,
          .eps = step.eps,
          .weight_decay = step.weight_decay,
          .decoupled = decoupled,
          .grad_scale = step.grad_scale,
          .step = step.step};
}

// Every rule scales the gradient and decays the weight in one of Adam's two ways.
HWY_INLINE Floats ScaleAndDecay(const AdamConstants& c, Floats gradient, Floats w) {
  const Floats g = hn::Mul(hn::Mul(gradient, hn::Set(kF32, c.prescale)), hn::Set(kF32, c.scale));
  return c.coupled_decay == 0 ? g : hn::MulAdd(hn::Set(kF32, c.coupled_decay), w, g);
}

// A rule's Apply advances the moments, and returns the new master.

template <Rule kWhich>
struct AdamRule {
  static constexpr Rule kRule = kWhich;

  explicit AdamRule(const RuleStep& step) : c(DeriveConstants(AsAdam(step, step.decoupled))) {}

  HWY_INLINE Floats Apply(Floats gradient, Floats w, Floats* moments) const {
    Floats moved = w;
    Advance<false>(c, gradient, moved, moments[0], moments[1]);
    if constexpr (kRule == Rule::kAdam) return moved;
    // Unlike Max, this passes on a NaN in the second moment on every instruction set.
    const Floats top = hn::IfThenElse(hn::Gt(moments[2], moments[1]), moments[2], moments[1]);
    moments[2] = top;
    const Floats root = hn::Sqrt(top);
    const Floats ratio =
        hn::Div(moments[0],
                hn::MulAdd(root, hn::Set(kF32, c.inverse_sqrt_correction2), hn::Set(kF32, c.eps)));
    return hn::NegMulAdd(hn::Set(kF32, c.step_size), ratio,
                         hn::Mul(hn::Set(kF32, c.master_factor), w));
  }

  AdamConstants c;
};

template <Rule kWhich>
struct SgdRule {
  static constexpr Rule kRule = kWhich;

  explicit SgdRule(const RuleStep& step)
      : c(DeriveConstants(AsAdam(step, /*decoupled=*/false))),
        lr(static_cast<float>(step.lr)),
        momentum(static_cast<float>(step.momentum)),
        gain(static_cast<float>(step.fresh ? 1 : 1 - step.dampening)),
        nesterov(step.nesterov) {}

  HWY_INLINE Floats Apply(Floats gradient, Floats w, Floats* moments) const {
    Floats g = ScaleAndDecay(c, gradient, w);
    if constexpr (kRule == Rule::kMomentumSgd) {
      moments[0] = hn::MulAdd(hn::Set(kF32, gain), g, hn::Mul(hn::Set(kF32, momentum), moments[0]));
      g = nesterov ? hn::MulAdd(hn::Set(kF32, momentum), moments[0], g) : moments[0];
    }
    return hn::NegMulAdd(hn::Set(kF32, lr), g, w);
  }

  AdamConstants c;
  float lr;
  float momentum;
  float gain;
  bool nesterov;
};

struct LionRule {
  static constexpr Rule kRule = Rule::kLion;

  explicit LionRule(const RuleStep& step)
      : c(DeriveConstants(AsAdam(step, /*decoupled=*/true))),
        lr(static_cast<float>(step.lr)),
        direction(step.beta1),
        moment(step.beta2) {}

  HWY_INLINE Floats Apply(Floats gradient, Floats w, Floats* moments) const {
    const Floats g = ScaleAndDecay(c, gradient, w);
    const Floats mixed = direction(moments[0], g);
    moments[0] = moment(moments[0], g);
    // Zero and NaN are their own signs. A NaN would otherwise freeze its weight unseen.
    const Floats sign = hn::IfThenElse(hn::Gt(hn::Abs(mixed), hn::Zero(kF32)),
                                       hn::CopySignToAbs(hn::Set(kF32, 1), mixed), mixed);
    return hn::NegMulAdd(hn::Set(kF32, lr), sign, hn::Mul(hn::Set(kF32, c.master_factor), w));
  }

  AdamConstants c;
  float lr;
  Lerp direction;
  Lerp moment;
};

struct AdagradRule {
  static constexpr Rule kRule = Rule::kAdagrad;

  explicit AdagradRule(const RuleStep& step)
      : c(DeriveConstants(AsAdam(step, /*decoupled=*/false))),
        lr(static_cast<float>(step.lr / (1 + static_cast<double>(step.step - 1) * step.lr_decay))) {
  }

  HWY_INLINE Floats Apply(Floats gradient, Floats w, Floats* moments) const {
    const Floats g = ScaleAndDecay(c, gradient, w);
    moments[0] = hn::MulAdd(g, g, moments[0]);
    const Floats ratio = hn::Div(g, hn::Add(hn::Sqrt(moments[0]), hn::Set(kF32, c.eps)));
    return hn::NegMulAdd(hn::Set(kF32, lr), ratio, w);
  }

  AdamConstants c;
  float lr;
};

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_RULES_INL_H_
