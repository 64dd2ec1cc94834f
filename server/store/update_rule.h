// The arithmetic of an optimizer. common/protocol/state_layout.h says which arrays it works on.

#ifndef FARSTEP_SERVER_STORE_UPDATE_RULE_H_
#define FARSTEP_SERVER_STORE_UPDATE_RULE_H_

#include <array>
#include <cstdint>
#include <memory>

#include "common/protocol/state_layout.h"

namespace farstep::server {

// A range of one chunk's elements.
struct UpdateSpans {
  int64_t size = 0;
  const void* gradient = nullptr;
  Dtype gradient_dtype = Dtype::kBf16;  // The weight's, or fp32 for a sum.
  // In the order of the layout's arrays.
  std::array<float*, kLargestLayout.arrays.size()> state{};
  // May start at `gradient` or before it, so an element's gradient must be read first. Null if only
  // the state is wanted.
  void* weight = nullptr;
  Dtype weight_dtype = Dtype::kBf16;
};

// Stateless, so workers share it.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  // Takes one step on the gradient times the options' grad_scale, and writes the new masters as
  // weights, rounded as kernels::Narrow rounds. `step` is the tensor's count, this one included.
  // An element's result must not depend on how a chunk is cut into ranges.
  virtual void Apply(const v1::Group& options, int64_t step, const UpdateSpans& spans) const = 0;
  // Writes the weights that Apply would, bit for bit, and nothing else. They lie apart from the
  // gradient.
  virtual void ComputeWeights(const v1::Group& options, int64_t step,
                              const UpdateSpans& spans) const = 0;
};

// Null if the rule's layout is not trained.
const UpdateRule* UpdateRuleOf(v1::Rule rule);

// One tensor's share of a commit.
struct UpdateStep {
  // For two steps of one tensor: whether they give the same bits.
  bool SameAs(const UpdateStep& other) const;

  const UpdateRule* rule = nullptr;
  std::shared_ptr<const v1::Group> options;
  int64_t count = 1;  // The tensor's steps, this one included.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_UPDATE_RULE_H_
