#include "common/protocol/layout.h"

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"
#include "common/protocol/unsaved.h"

namespace farstep {

absl::StatusOr<int64_t> CountElements(const v1::Tensor& tensor) {
  if (tensor.name().empty() || std::ssize(tensor.name()) > kMaxNameBytes) {
    return Invalid("a tensor's name must have 1 to {} bytes, not {}", kMaxNameBytes,
                   tensor.name().size());
  }
  if (tensor.dtype() < v1::DTYPE_BF16 || tensor.dtype() > v1::DTYPE_FP32) {
    return Invalid("tensor {} has the unknown dtype {}", Quoted(tensor.name()),
                   static_cast<int>(tensor.dtype()));
  }
  if (const absl::Status status = CheckLayout(tensor.rule(), tensor.moments(), tensor.average());
      !status.ok()) {
    return At("tensor " + Quoted(tensor.name()), status);
  }
  if (!LayoutOf(tensor).trained() && !IsUnsaved(tensor)) {
    return Invalid("tensor {} has the rule {}, which no checkpoint holds; begin its name with {}",
                   Quoted(tensor.name()), LayoutOf(tensor).Name(), Quoted(kUnsavedPrefix));
  }
  if (tensor.shape_size() > kMaxDimensions) {
    return Invalid("tensor {} has {} dimensions; the limit is {}", Quoted(tensor.name()),
                   tensor.shape_size(), kMaxDimensions);
  }
  constexpr int64_t kLimit = kMaxChunks * kChunkElements;
  int64_t elements = 1;
  for (const int64_t extent : tensor.shape()) {
    if (extent < 0 || __builtin_mul_overflow(elements, extent, &elements) || elements > kLimit) {
      return Invalid("tensor {} is {}; a shape must give 0 to {} elements", Quoted(tensor.name()),
                     TypeOf(tensor), kLimit);
    }
  }
  return elements;
}

std::string TypeOf(const v1::Tensor& tensor) {
  std::string type =
      fmt::format("{}[{}]", NameOf(DtypeOf(tensor)), absl::StrJoin(tensor.shape(), ", "));
  if (LayoutOf(tensor).IsDefault()) return type;
  return fmt::format("{} ({})", type, LayoutOf(tensor).Name());
}

absl::Status CheckRegion(const Region& region, int64_t elements) {
  const auto within = [&](int64_t value) { return value >= 0 && value <= elements; };
  bool valid = within(region.offset) && within(region.run) && region.count >= 0;
  if (valid && region.run > 0 && region.count > 0) {
    const int64_t room = elements - region.offset - region.run;
    valid = room >= 0 && (region.count == 1 || (region.stride >= region.run &&
                                                region.count - 1 <= room / region.stride));
  }
  if (valid) return absl::OkStatus();
  return Invalid("{} runs of {} elements from {}, {} apart, overlap or do not fit in {} elements",
                 region.count, region.run, region.offset, region.stride, elements);
}

int64_t ElementsBefore(const Region& region, int64_t position) {
  const int64_t distance = position - region.offset;
  if (distance <= 0 || region.size() == 0) return 0;
  const int64_t row = region.count == 1 ? 0 : std::min(distance / region.stride, region.count - 1);
  return row * region.run + std::min(distance - row * region.stride, region.run);
}

Piece::Piece(const Region& region, int64_t chunk)
    : region(region),
      chunk(chunk),
      begin(ElementsBefore(region, chunk * kChunkElements)),
      size(ElementsBefore(region, (chunk + 1) * kChunkElements) - begin) {}

}  // namespace farstep
