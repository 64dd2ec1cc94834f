#include "common/protocol/state_layout.h"

#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "farstep/types.h"

namespace farstep {

static_assert(kLargestLayout.Bytes(kChunkElements) <= kMaxPayloadBytes,
              "a chunk's FIELD_STATE travels in one frame");
static_assert(std::ranges::all_of(kStateLayouts, [](const StateLayout& layout) {
  return layout.arrays.front() == v1::FIELD_MASTER;
}));

absl::Status CheckRule(v1::Rule rule) {
  if (v1::Rule_IsValid(rule)) return absl::OkStatus();
  std::vector<std::string> names;
  names.reserve(kStateLayouts.size());
  for (const StateLayout& layout : kStateLayouts) names.emplace_back(layout.rule_name);
  return Invalid("update rule {} is unknown to this version of Farstep, which has {}; upgrade it",
                 static_cast<int>(rule), absl::StrJoin(names, ", "));
}

absl::Status CheckServerHas(v1::Rule rule, const v1::DescribeReply& server) {
  const auto& listed = server.rules();
  if (listed.empty() ? rule == v1::RULE_ADAM : std::ranges::count(listed, rule) > 0) {
    return absl::OkStatus();
  }
  return Invalid("it runs Farstep {}, which lacks the update rule {}; upgrade that server",
                 Printable(server.version()), LayoutOf(rule).rule_name);
}

}  // namespace farstep
