#include "common/protocol/group_options.h"

#include <cmath>
#include <utility>

#include "common/base/status.h"

namespace farstep {

absl::Status CheckAverageDecay(double decay) {
  if (decay >= 0 && decay <= 1) return absl::OkStatus();
  return Invalid("the average's decay must be in [0, 1], not {}", decay);
}

absl::Status CheckGroup(const v1::Group& group) {
  for (const auto& [name, value] : {std::pair{"lr", group.lr()},
                                    {"eps", group.eps()},
                                    {"weight_decay", group.weight_decay()},
                                    {"momentum", group.momentum()},
                                    {"lr_decay", group.lr_decay()}}) {
    if (!(value >= 0 && value <= kLargestFactor)) {
      return Invalid("{} must be finite and not negative, not {}", name, value);
    }
  }
  for (const double beta : {group.beta1(), group.beta2()}) {
    if (!(beta >= 0 && beta < 1)) return Invalid("betas must be in [0, 1), not {}", beta);
  }
  if (!(std::abs(group.dampening()) <= kLargestFactor)) {
    return Invalid("dampening must be finite, not {}", group.dampening());
  }
  FARSTEP_RETURN_IF_ERROR(CheckAverageDecay(group.average_decay()));
  if (!(std::abs(group.grad_scale()) <= kLargestFactor)) {
    return Invalid("the gradient's scale must be finite, not {}", group.grad_scale());
  }
  return absl::OkStatus();
}

std::string DescribeGroup(const v1::Group& group) {
  std::string text = fmt::format(
      "lr {}, betas ({}, {}), eps {}, {} weight decay {}, gradient factor {}", group.lr(),
      group.beta1(), group.beta2(), group.eps(), group.decoupled() ? "decoupled" : "coupled",
      group.weight_decay(), group.grad_scale());
  for (const auto& [name, value] : {std::pair{"momentum", group.momentum()},
                                    {"dampening", group.dampening()},
                                    {"lr_decay", group.lr_decay()},
                                    {"average", group.average_decay()}}) {
    if (value != 0) text += fmt::format(", {} {}", name, value);
  }
  return group.nesterov() ? text + ", Nesterov" : text;
}

}  // namespace farstep
