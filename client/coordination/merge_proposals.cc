#include "client/coordination/merge_proposals.h"

#include <map>
#include <string>
#include <vector>

#include "common/protocol/decision.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/group_options.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {
namespace {

bool SameType(const v1::Tensor& a, const v1::Tensor& b) {
  return a.dtype() == b.dtype() && LayoutOf(a).SameState(LayoutOf(b)) &&
         std::equal(a.shape().begin(), a.shape().end(), b.shape().begin(), b.shape().end());
}

std::string AdviceOnLayout(const StateLayout& wanted, const StateLayout& held) {
  if (wanted.SameState(held)) return "";
  if (wanted.rule() == held.rule()) {
    return "; to change moments or average, load a checkpoint into a new job";
  }
  return fmt::format("; its rule there is {}, so resume with that optimizer, or name another job",
                     kRules[held.rule()].name);
}

absl::Status MergeCounters(std::span<const v1::Proposal> proposals, v1::Progress& progress) {
  v1::Progress merged = proposals[0].step().restore();
  *merged.mutable_tensor_steps() = progress.tensor_steps();
  for (const v1::Proposal& proposal : proposals) {
    const auto& steps = proposal.step().restore().tensor_steps();
    for (int id = 0; id < std::min(steps.size(), merged.tensor_steps_size()); ++id) {
      if (steps[id] >= 0) merged.set_tensor_steps(id, steps[id]);
    }
  }
  progress = std::move(merged);
  return CheckProgress(progress);
}

// A rank that missed a drop would leave the dropped gradient in the chunks that it pushed.
absl::Status CheckGenerations(std::span<const v1::Proposal> proposals, const Catalog& catalog) {
  std::map<uint32_t, std::pair<uint32_t, size_t>> first_seen;
  for (size_t rank = 0; rank < proposals.size(); ++rank) {
    for (const auto& [tensor, generation] : proposals[rank].step().generations()) {
      const auto [other, other_rank] =
          first_seen.try_emplace(tensor, generation, rank).first->second;
      if (other == generation) continue;
      return OutOfOrder("ranks {} and {} have not cleared the gradient of tensor {} equally often",
                        other_rank, rank, Quoted(catalog[tensor].spec.name()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::TensorList> MergeTensors(std::span<const v1::Proposal> proposals,
                                            const Catalog& catalog) {
  v1::TensorList merged;
  std::map<std::string, std::pair<const v1::Tensor*, size_t>> first_proposed;
  for (size_t rank = 0; rank < proposals.size(); ++rank) {
    for (const v1::Tensor& tensor : proposals[rank].add().tensors()) {
      FARSTEP_RETURN_IF_ERROR(CountElements(tensor).status());
      if (const std::optional<int> id = catalog.Find(tensor.name())) {
        const v1::Tensor& known = catalog[*id].spec;
        if (SameType(tensor, known)) continue;
        return WithReason(
            Invalid("tensor {} is {} on rank {}, but {} in the job{}", Quoted(tensor.name()),
                    TypeOf(tensor), rank, TypeOf(known),
                    AdviceOnLayout(LayoutOf(tensor), LayoutOf(known))),
            tensor.dtype() == known.dtype() ? v1::REASON_UNSPECIFIED : v1::REASON_OTHER_DTYPE);
      }
      const auto [entry, added] = first_proposed.try_emplace(tensor.name(), &tensor, rank);
      const auto [other, other_rank] = entry->second;
      if (added) {
        *merged.add_tensors() = tensor;
      } else if (other_rank == rank) {
        return Invalid("two tensors are named {}", Quoted(tensor.name()));
      } else if (!SameType(tensor, *other)) {
        return Invalid("tensor {} is {} on rank {}, but {} on rank {}", Quoted(tensor.name()),
                       TypeOf(tensor), rank, TypeOf(*other), other_rank);
      }
    }
  }
  return merged;
}

absl::StatusOr<v1::Record> MergeSteps(std::span<const v1::Proposal> proposals,
                                      const Catalog& catalog, const v1::Progress& progress) {
  struct Use {
    int rank = -1;
    uint32_t group = 0;
  };
  std::vector<Use> uses(catalog.size());
  std::map<decltype(GroupKey({})), uint32_t> groups;
  v1::Record record;
  *record.mutable_progress() = progress;
  const v1::StepProposal& leader = proposals[0].step();
  record.set_average_decay(leader.average_decay());

  for (int rank = 0; rank < std::ssize(proposals); ++rank) {
    const v1::StepProposal& step = proposals[rank].step();
    if (step.has_restore() != leader.has_restore()) {
      return OutOfOrder("of ranks 0 and {}, one is stepping and the other is loading state", rank);
    }
    if (step.max_grad_norm() != leader.max_grad_norm()) {
      return Invalid("max_grad_norm is {} on rank {}, but {} on rank 0", step.max_grad_norm(), rank,
                     leader.max_grad_norm());
    }
    record.add_rank_states(step.state());
    for (int i = 0; i < step.tensors_size(); ++i) {
      const v1::Group& group = step.groups(static_cast<int>(step.tensor_groups(i)));
      const auto [entry, added] = groups.try_emplace(GroupKey(group), groups.size());
      if (added) *record.add_groups() = group;
      const Use use{rank, entry->second};
      Use& first = uses[step.tensors(i)];
      const std::string& name = catalog[step.tensors(i)].spec.name();
      if (first.rank < 0) {
        first = use;
        record.add_tensors(step.tensors(i));
        record.add_tensor_groups(use.group);
      } else if (first.group != use.group) {
        return Invalid("tensor {} has {} on rank {}, but {} on rank {}", Quoted(name),
                       DescribeGroup(group), rank,
                       DescribeGroup(record.groups(static_cast<int>(first.group))), first.rank);
      }
    }
  }
  FARSTEP_RETURN_IF_ERROR(CheckGenerations(proposals, catalog));
  if (leader.has_restore()) {
    FARSTEP_RETURN_IF_ERROR(MergeCounters(proposals, *record.mutable_progress()));
  }
  return record;
}

}  // namespace farstep::client
