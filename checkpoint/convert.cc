#include "checkpoint/convert.h"

#include <algorithm>

#include "common/base/status.h"
#include "kernels/cpu/moments.h"

namespace farstep::checkpoint {

std::vector<std::byte> Convert(Bytes state, int64_t size, const StateLayout& from,
                               const StateLayout& to) {
  std::vector<std::byte> converted(to.Bytes(size));
  std::vector<std::byte> aligned;
  std::vector<float> values(size);
  std::byte* next = converted.data();
  for (const StateArray& array : to.arrays()) {
    const int64_t index = from.Has(array.field) ? from.IndexOf(array.field) : 0;
    int64_t offset = 0;
    for (const StateArray& earlier : from.arrays().first(index)) offset += earlier.Bytes(size);
    const StateArray& source = from.arrays()[index];
    const Bytes stored = state.subspan(offset, source.Bytes(size));
    if (source.format == array.format) {
      std::ranges::copy(stored, next);
    } else {
      aligned.assign(stored.begin(), stored.end());
      kernels::DecodeMoments(aligned.data(), source.format, source.sign, 0, size, values.data());
      kernels::EncodeMoments(values.data(), size, array.format, array.sign, next);
    }
    next += array.Bytes(size);
  }
  return converted;
}

absl::Status VisitConverted(const Run& run, Bytes bytes, const WantedLayout& wanted,
                            const Visit& visit) {
  std::vector<const StateLayout*> layouts;
  bool same = true;
  for (const v1::Range& range : run.ranges) {
    FARSTEP_ASSIGN_OR_RETURN(layouts.emplace_back(), wanted(range.tensor()));
    if (layouts.back()->rule() != range.rule()) {
      return Invalid("tensor {} has the state of {}, and cannot load that of {}", range.tensor(),
                     layouts.back()->Name(), LayoutOf(range).Name());
    }
    same &= layouts.back()->SameState(LayoutOf(range));
  }
  if (same) return visit(run, bytes);
  for (size_t i = 0; i < layouts.size(); ++i) {
    const v1::Range& range = run.ranges[i];
    const std::vector<std::byte> state =
        Convert(bytes.first(BytesOf(range)), range.size(), LayoutOf(range), *layouts[i]);
    bytes = bytes.subspan(BytesOf(range));
    Run one{{range}, std::ssize(state)};
    SetLayout(*layouts[i], one.ranges[0]);
    FARSTEP_RETURN_IF_ERROR(visit(one, state));
  }
  return absl::OkStatus();
}

}  // namespace farstep::checkpoint
