// The hyper-parameters of a v1::Group, for the code that only checks, compares and passes them on.

#ifndef FARSTEP_COMMON_PROTOCOL_GROUP_OPTIONS_H_
#define FARSTEP_COMMON_PROTOCOL_GROUP_OPTIONS_H_

#include <limits>
#include <string>
#include <tuple>

#include "absl/status/status.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// The kernels take their factors in fp32.
inline constexpr double kLargestFactor = std::numeric_limits<float>::max();

// Clients check too, since a commit that the servers refuse could not be taken back.
absl::Status CheckGroup(const v1::Group& group);
absl::Status CheckAverageDecay(double decay);

// Equal for groups that give the same update.
inline auto GroupKey(const v1::Group& group) {
  return std::tuple(group.lr(), group.beta1(), group.beta2(), group.eps(), group.weight_decay(),
                    group.decoupled(), group.grad_scale(), group.momentum(), group.dampening(),
                    group.nesterov(), group.lr_decay(), group.average_decay());
}

std::string DescribeGroup(const v1::Group& group);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_GROUP_OPTIONS_H_
