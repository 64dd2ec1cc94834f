#include "common/protocol/decision.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/base/status.h"
#include "common/protocol/group_options.h"

namespace farstep {
namespace {

constexpr double kLargestScale = 0x1p100;

bool IsScale(double scale) { return scale >= 1 / kLargestScale && scale <= kLargestScale; }

// Returns whether the skip is one too many.
bool CountSkip(const StepRules& rules, v1::Progress& progress) {
  progress.set_skips_in_a_row(progress.skips_in_a_row() + 1);
  bool hopeless = progress.skips_in_a_row() >= rules.max_skips;
  const LossScale& scale = rules.loss_scale;
  if (scale.dynamic) {
    progress.set_clean_steps(0);
    progress.set_overflows(progress.overflows() + 1);
    hopeless |= progress.loss_scale() <= scale.minimum;
    if (progress.overflows() >= scale.hysteresis) {
      progress.set_loss_scale(std::max(progress.loss_scale() / scale.factor, scale.minimum));
    }
  }
  return hopeless;
}

void CountStep(const LossScale& scale, v1::Progress& progress) {
  progress.set_step(progress.step() + 1);
  progress.set_skips_in_a_row(0);
  if (!scale.dynamic) return;
  progress.set_clean_steps(progress.clean_steps() + 1);
  if (progress.clean_steps() < scale.window) return;
  progress.set_clean_steps(0);
  progress.set_overflows(0);
  progress.set_loss_scale(std::min(progress.loss_scale() * scale.factor, kLargestScale));
}

}  // namespace

absl::Status CheckLossScale(const LossScale& scale) {
  if (!IsScale(scale.initial)) {
    return Invalid("the loss scale must be between 2^-100 and 2^100, not {}", scale.initial);
  }
  if (!scale.dynamic) return absl::OkStatus();
  if (!IsScale(scale.minimum) || scale.minimum > scale.initial) {
    return Invalid("the loss scale's minimum must be between 2^-100 and its initial {}, not {}",
                   scale.initial, scale.minimum);
  }
  if (scale.window < 1 || scale.hysteresis < 1) {
    return Invalid("the loss scale's window ({}) and hysteresis ({}) must be at least 1",
                   scale.window, scale.hysteresis);
  }
  if (!(scale.factor > 1 && IsScale(scale.factor))) {
    return Invalid("the loss scale's factor must be above 1, not {}", scale.factor);
  }
  return absl::OkStatus();
}

absl::Status CheckProgress(const v1::Progress& progress) {
  if (!IsScale(progress.loss_scale())) {
    return Invalid("the loss scale must be between 2^-100 and 2^100, not {}",
                   progress.loss_scale());
  }
  const auto is_count = [](int64_t count) { return count >= 0 && count < (int64_t{1} << 53); };
  if (!is_count(progress.step()) || !is_count(progress.clean_steps()) ||
      !is_count(progress.overflows()) || !is_count(progress.skips_in_a_row()) ||
      !std::all_of(progress.tensor_steps().begin(), progress.tensor_steps().end(), is_count)) {
    return Invalid("step counts must be between 0 and 2^53");
  }
  return absl::OkStatus();
}

v1::Outcome Decide(const StepRules& rules, std::span<const double> squares, v1::Record& record) {
  v1::Progress& progress = *record.mutable_progress();
  v1::Outcome outcome;
  // The scale that backward used, not the one that this step may choose for the next.
  const double loss_scale = progress.loss_scale();
  outcome.set_loss_scale(loss_scale);

  std::vector<double> terms(squares.size());
  for (int i = 0; i < record.tensors_size(); ++i) {
    const double factor =
        record.groups(static_cast<int>(record.tensor_groups(i))).grad_scale() / loss_scale;
    terms[i] = squares[i] * factor * factor;
  }
  auto culprit = std::ranges::find_if_not(terms, [](double term) { return std::isfinite(term); });
  if (culprit == terms.end()) culprit = std::ranges::max_element(terms);
  const auto culprit_index = static_cast<int>(culprit - terms.begin());
  if (!terms.empty() && std::isfinite(*culprit)) std::ranges::sort(terms);
  const double norm = std::sqrt(std::accumulate(terms.begin(), terms.end(), 0.0));
  outcome.set_grad_norm(norm);

  // PyTorch's coefficient, so that a run matches one with clip_grad_norm_.
  const double clip =
      rules.max_grad_norm > 0 ? std::min(rules.max_grad_norm / (norm + 1e-6), 1.0) : 1.0;
  // A scale below one can push a finite gradient out of fp32 when it is undone.
  if (!std::isfinite(norm) || norm * clip > kLargestFactor) {
    outcome.set_skipped(true);
    outcome.set_culprit(record.tensors(culprit_index));
    outcome.set_hopeless(CountSkip(rules, progress));
    record.clear_groups();
    record.clear_tensors();
    record.clear_tensor_groups();
  } else if (!terms.empty()) {
    CountStep(rules.loss_scale, progress);
    for (v1::Group& group : *record.mutable_groups()) {
      group.set_grad_scale(group.grad_scale() * clip / loss_scale);
    }
    for (const uint32_t tensor : record.tensors()) {
      ++(*progress.mutable_tensor_steps())[static_cast<int>(tensor)];
    }
  }
  *outcome.mutable_progress() = progress;
  *outcome.mutable_updated() = record.tensors();
  return outcome;
}

}  // namespace farstep
