#ifndef FARSTEP_SERVER_STORE_UPDATE_STEP_H_
#define FARSTEP_SERVER_STORE_UPDATE_STEP_H_

#include <cstdint>
#include <memory>

#include "common/protocol/state_layout.h"
#include "kernels/cpu/update.h"

namespace farstep::server {

// One tensor's share of a commit.
struct UpdateStep {
  // For two steps of one tensor: whether they give the same bits.
  bool SameAs(const UpdateStep& other) const;

  kernels::RuleStep ForKernel(const StateLayout& layout) const;

  std::shared_ptr<const v1::Group> options;
  int64_t count = 1;  // The tensor's steps, this one included.
  uint64_t key = 0;   // For the rounding of moments. It depends on the tensor's name alone.
  // The tensor sits the step out, so only its average moves.
  bool average_only = false;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_UPDATE_STEP_H_
