#include "client/transfer/commit_forecast.h"

#include <vector>

#include "common/protocol/group_options.h"

namespace farstep::client {
namespace {

// As Decide leaves it in a step that is not clipped.
v1::Group Unscaled(v1::Group group, double loss_scale) {
  group.set_grad_scale(group.grad_scale() / loss_scale);
  return group;
}

}  // namespace

void CommitForecast::Set(const v1::StepProposal& step, const v1::Progress& progress) {
  loss_scale_ = progress.loss_scale();
  last_clipped_ = step.max_grad_norm() > 0 && !(progress.last_grad_norm() < step.max_grad_norm());
  groups_.clear();
  std::vector<std::shared_ptr<const v1::Group>> groups;
  for (const v1::Group& group : step.groups()) {
    groups.push_back(std::make_shared<v1::Group>(Unscaled(group, loss_scale_)));
    // The servers would refuse the push.
    if (!CheckGroup(*groups.back()).ok()) return;
  }
  for (int i = 0; i < step.tensors_size(); ++i) {
    groups_[static_cast<int>(step.tensors(i))] = groups[step.tensor_groups(i)];
  }
}

std::shared_ptr<const v1::Group> CommitForecast::For(int tensor) const {
  const auto found = groups_.find(tensor);
  return found == groups_.end() || last_clipped_ || last_wrong_ ? nullptr : found->second;
}

void CommitForecast::Judge(const v1::StepProposal& step) {
  last_wrong_ = false;
  for (int i = 0; i < step.tensors_size() && !last_wrong_; ++i) {
    const auto found = groups_.find(static_cast<int>(step.tensors(i)));
    if (found == groups_.end()) continue;
    const v1::Group& group = step.groups(static_cast<int>(step.tensor_groups(i)));
    last_wrong_ = GroupKey(Unscaled(group, loss_scale_)) != GroupKey(*found->second);
  }
}

}  // namespace farstep::client
