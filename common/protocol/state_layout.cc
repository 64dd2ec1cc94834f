#include "common/protocol/state_layout.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "common/base/status.h"

namespace farstep {
namespace {

constexpr int kLayoutsPerRule = v1::Moments_ARRAYSIZE * 2 * 2;

// By rule, then moments, then average, then early weights.
constexpr std::array kLayouts = [] {
  std::array<StateLayout, kRules.size() * kLayoutsPerRule> layouts;
  for (int i = 0; i < std::ssize(layouts); ++i) {
    layouts[i] =
        StateLayout(static_cast<v1::Rule>(i / kLayoutsPerRule),
                    static_cast<v1::Moments>(i % kLayoutsPerRule / 4), i / 2 % 2 != 0, i % 2 != 0);
  }
  return layouts;
}();

static_assert(std::ranges::all_of(kLayouts, [](const StateLayout& layout) {
  return layout.Bytes(kChunkElements) <= kMaxChunkBytes;
}));
static_assert(StateLayout(v1::RULE_ADAM, v1::MOMENTS_BF16).format() ==
                  kernels::MomentFormat::kBf16 &&
              StateLayout(v1::RULE_ADAM, v1::MOMENTS_INT8).format() ==
                  kernels::MomentFormat::kInt8);

std::string_view NameOfMoments(v1::Moments moments) {
  return NameOf(static_cast<Moments>(moments));
}

}  // namespace

std::string StateLayout::Name() const {
  std::string name(kRules[rule_].name);
  if (moments_ != v1::MOMENTS_FP32) name += fmt::format(", {} moments", NameOfMoments(moments_));
  return average_ ? name + ", average" : name;
}

const StateLayout& LayoutOf(v1::Rule rule, v1::Moments moments, bool average, bool early_weights) {
  const StateLayout wanted(rule, moments, average, early_weights);
  return kLayouts[rule * kLayoutsPerRule + wanted.moments() * 4 + (average ? 2 : 0) +
                  (wanted.early_weights() ? 1 : 0)];
}

absl::Status CheckLayout(v1::Rule rule, v1::Moments moments, bool average) {
  if (!v1::Rule_IsValid(rule)) {
    std::vector<std::string> names;
    names.reserve(kRules.size());
    for (const RuleFacts& facts : kRules) names.emplace_back(facts.name);
    return Invalid("update rule {} is unknown to this version of Farstep, which has {}; upgrade it",
                   static_cast<int>(rule), absl::StrJoin(names, ", "));
  }
  if (!v1::Moments_IsValid(moments)) {
    return Invalid("moments of format {} are unknown to this version of Farstep; upgrade it",
                   static_cast<int>(moments));
  }
  const StateLayout layout(rule, moments, average);
  if (average && !layout.trained()) return Invalid("raw bytes have no average");
  const std::string_view why = kernels::WhyUnsound(layout.kernel(), layout.format());
  if (why.empty()) return absl::OkStatus();
  return Invalid("{} cannot have {} moments, because {}; use bf16 moments", kRules[rule].name,
                 NameOfMoments(moments), why);
}

absl::Status CheckServerHas(const StateLayout& layout, const v1::DescribeReply& server) {
  std::string lacking;
  if (layout.rule() != v1::RULE_ADAM && std::ranges::count(server.rules(), layout.rule()) == 0) {
    lacking = fmt::format("the update rule {}", kRules[layout.rule()].name);
  } else if (layout.moments() != v1::MOMENTS_FP32 &&
             std::ranges::count(server.moments(), layout.moments()) == 0) {
    lacking = fmt::format("{} moments", NameOfMoments(layout.moments()));
  } else if (layout.average() && !server.averages()) {
    lacking = "the moving average";
  } else {
    return absl::OkStatus();
  }
  return Invalid("it runs Farstep {}, which lacks {}; upgrade that server",
                 Printable(server.version()), lacking);
}

}  // namespace farstep
