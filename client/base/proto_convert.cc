#include "client/base/proto_convert.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "common/net/address.h"
#include "common/protocol/decision.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/group_options.h"
#include "common/protocol/limits.h"

namespace farstep::client {
namespace {

// By State.
constexpr std::array kStateFields = {
    v1::FIELD_MASTER,          v1::FIELD_EXP_AVG, v1::FIELD_EXP_AVG_SQ, v1::FIELD_MAX_EXP_AVG_SQ,
    v1::FIELD_MOMENTUM_BUFFER, v1::FIELD_SUM,     v1::FIELD_AVERAGE};

v1::Group GroupOf(const GroupOptions& options, double scale, bool average) {
  v1::Group group;
  group.set_lr(options.lr);
  group.set_beta1(options.beta1);
  group.set_beta2(options.beta2);
  group.set_eps(options.eps);
  group.set_weight_decay(options.weight_decay);
  group.set_decoupled(options.decoupled);
  group.set_grad_scale(options.maximize ? -scale : scale);
  group.set_momentum(options.momentum);
  group.set_dampening(options.dampening);
  group.set_nesterov(options.nesterov);
  group.set_lr_decay(options.lr_decay);
  if (average) group.set_average_decay(options.average_decay);
  return group;
}

}  // namespace

absl::Status CheckOptions(const JobOptions& options) {
  FARSTEP_RETURN_IF_ERROR(CheckLossScale(options.loss_scale));
  if (!(options.timeout > 0 && options.timeout <= 1e7)) {
    return Invalid("timeout must be above 0 and at most 1e7 seconds, not {}", options.timeout);
  }
  if (options.gradients > Gradients::kInt4) {
    return Invalid("gradients must be exact, int8 or int4, not number {}",
                   static_cast<int>(options.gradients));
  }
  // A healthy server takes nearly that long to answer on a busy host.
  if (!(options.failover >= 0.05)) {
    return Invalid("failover must be at least 0.05 seconds, not {}", options.failover);
  }
  if (options.publish_every < 0) return Invalid("publish_every must not be negative");
  if (options.max_skips < 1) return Invalid("max_skips must be at least 1");
  if (options.ranks < 1 || options.ranks > kMaxRanks || options.rank < 0 ||
      options.rank >= options.ranks) {
    return Invalid("rank {} of {} is not a rank of 1 to {}", options.rank, options.ranks,
                   kMaxRanks);
  }
  if (options.ranks > 1 && !options.broadcast) {
    return Invalid("a job with several ranks needs a broadcast function");
  }
  if (options.resume != Resume::kNo && options.name.empty()) {
    return Invalid("only a named job can be resumed");
  }
  if (options.rank > 0) return absl::OkStatus();
  const Checkpoints& series = options.checkpoints;
  if (series.keep < 1 || series.every < 0 || (series.every > 0 && series.folder.empty())) {
    return Invalid("checkpoints need a folder, an interval that is not negative, and one to keep");
  }
  if (options.replicas != 1 && options.replicas != 2) {
    return Invalid("replicas must be 1 or 2, not {}", options.replicas);
  }
  if (!options.spares.empty()) {
    if (options.replicas == 1) return Invalid("spares are of use only with replicas=2");
    FARSTEP_RETURN_IF_ERROR(At("spares", CheckServers(options.spares, !options.connect)));
  }
  return CheckServers(options.servers, /*parse=*/!options.connect);
}

absl::Status CheckServers(const std::vector<std::string>& servers, bool parse) {
  if (servers.empty() || std::ssize(servers) > kMaxServers) {
    return Invalid("a job needs 1 to {} servers, not {}", kMaxServers, servers.size());
  }
  if (!parse) return absl::OkStatus();
  for (const std::string& server : servers) FARSTEP_RETURN_IF_ERROR(ParseServer(server).status());
  return absl::OkStatus();
}

v1::Refusal ToWire(const absl::Status& status) {
  v1::Refusal refusal;
  refusal.set_code(status.raw_code());
  refusal.set_message(Shortened(MessageOf(status)));
  if (ReasonOf(status) != v1::REASON_UNSPECIFIED) *refusal.mutable_detail() = DetailOf(status);
  return refusal;
}

absl::Status FromWire(const v1::Refusal& refusal) {
  return WithDetail({static_cast<absl::StatusCode>(refusal.code()), refusal.message()},
                    refusal.detail());
}

std::string Shortened(std::string text) {
  size_t limit = kMaxReasonBytes;
  if (text.size() <= limit) return text;
  while (limit > 0 && (text[limit] & 0xC0) == 0x80) --limit;
  text.resize(limit);
  return text;
}

v1::Tensor ToWire(const TensorSpec& spec) {
  v1::Tensor tensor;
  tensor.set_name(spec.name);
  tensor.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  tensor.set_dtype(static_cast<v1::Dtype>(spec.dtype));
  tensor.set_rule(static_cast<v1::Rule>(spec.rule));
  tensor.set_moments(static_cast<v1::Moments>(spec.moments));
  tensor.set_average(spec.average);
  return tensor;
}

TensorSpec FromWire(const v1::Tensor& tensor) {
  return {tensor.name(),
          {tensor.shape().begin(), tensor.shape().end()},
          DtypeOf(tensor),
          static_cast<Rule>(tensor.rule()),
          static_cast<Moments>(tensor.moments()),
          tensor.average()};
}

v1::Field ToWire(State state) {
  const auto index = static_cast<size_t>(state);
  return index < kStateFields.size() ? kStateFields[index] : v1::FIELD_UNSPECIFIED;
}

State FromWire(v1::Field array) {
  return static_cast<State>(std::ranges::find(kStateFields, array) - kStateFields.begin());
}

v1::Progress ToWire(const Progress& progress) {
  v1::Progress wire;
  wire.set_step(progress.step);
  wire.mutable_tensor_steps()->Add(progress.tensor_steps.begin(), progress.tensor_steps.end());
  wire.set_loss_scale(progress.loss_scale);
  wire.set_clean_steps(progress.clean_steps);
  wire.set_overflows(progress.overflows);
  wire.set_skips_in_a_row(progress.skips_in_a_row);
  wire.set_loading(progress.loading);
  wire.set_last_grad_norm(progress.last_grad_norm);
  wire.set_last_loss_scale(progress.last_loss_scale);
  return wire;
}

Progress FromWire(const v1::Progress& progress) {
  return {.step = progress.step(),
          .tensor_steps = {progress.tensor_steps().begin(), progress.tensor_steps().end()},
          .loss_scale = progress.loss_scale(),
          .clean_steps = progress.clean_steps(),
          .overflows = progress.overflows(),
          .skips_in_a_row = progress.skips_in_a_row(),
          .loading = progress.loading(),
          .last_grad_norm = progress.last_grad_norm(),
          .last_loss_scale = progress.last_loss_scale()};
}

StepResult FromWire(const v1::Outcome& outcome) {
  return {.skipped = outcome.skipped(),
          .culprit = static_cast<int>(outcome.culprit()),
          .grad_norm = outcome.grad_norm(),
          .loss_scale = outcome.loss_scale(),
          .updated = {outcome.updated().begin(), outcome.updated().end()}};
}

absl::StatusOr<v1::StepProposal> ToWire(std::span<const Update> updates, const StepOptions& options,
                                        const Catalog& catalog) {
  if (!(options.max_grad_norm >= 0)) {
    return Invalid("max_grad_norm must not be {}", options.max_grad_norm);
  }
  v1::StepProposal proposal;
  proposal.set_max_grad_norm(options.max_grad_norm);
  proposal.set_state(options.state);
  proposal.set_average_decay(options.groups.empty() ? 1 : options.groups[0].average_decay);
  FARSTEP_RETURN_IF_ERROR(CheckAverageDecay(proposal.average_decay()));
  std::map<std::tuple<int, double, bool>, uint32_t> groups;
  std::vector<bool> listed(catalog.size());
  for (const Update& update : updates) {
    FARSTEP_RETURN_IF_ERROR(catalog.CheckId(update.tensor));
    if (update.group < 0 || update.group >= std::ssize(options.groups) ||
        !std::isfinite(update.scale) || listed[update.tensor]) {
      return Invalid("tensor {} must be listed once, in one of {} groups, with a finite scale",
                     Quoted(catalog[update.tensor].spec.name()), options.groups.size());
    }
    listed[update.tensor] = true;
    const v1::Tensor& spec = catalog[update.tensor].spec;
    const GroupOptions& own = options.groups[update.group];
    if (own.momentum != 0 && spec.rule() == v1::RULE_SGD) {
      return Invalid(
          "tensor {} has the rule sgd, which keeps no momentum; add it with momentum_sgd",
          Quoted(spec.name()));
    }
    const auto [entry, added] =
        groups.try_emplace({update.group, update.scale, spec.average()}, groups.size());
    if (added) {
      const v1::Group& group = *proposal.add_groups() = GroupOf(own, update.scale, spec.average());
      FARSTEP_RETURN_IF_ERROR(At(fmt::format("group {}", update.group), CheckGroup(group)));
    }
    proposal.add_tensors(update.tensor);
    proposal.add_tensor_groups(entry->second);
  }
  return proposal;
}

}  // namespace farstep::client
