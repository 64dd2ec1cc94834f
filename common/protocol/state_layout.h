// What a server keeps for each element of a tensor, which depends on the tensor's update rule.
// Whatever places, admits, spills, copies or saves state takes its sizes from here.

#ifndef FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_
#define FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "farstep/dtype.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// The type of every array of state.
inline constexpr Dtype kStateDtype = Dtype::kFp32;

// Whether the field passes through a chunk's slot, and is no array of its state.
constexpr bool IsSlotField(v1::Field field) {
  return field == v1::FIELD_GRADIENT || field == v1::FIELD_WEIGHT;
}

// The type in which a field of a tensor of `dtype` travels.
constexpr Dtype WireDtype(v1::Field field, Dtype dtype) {
  return IsSlotField(field) ? dtype : kStateDtype;
}

struct StateLayout {
  // Of the arrays, as they travel, are spilled and are saved.
  constexpr int64_t Bytes(int64_t elements) const {
    return std::ssize(arrays) * elements * SizeOf(kStateDtype);
  }
  // Of the slots, which never leave memory.
  constexpr int64_t SlotBytes(int64_t elements, Dtype dtype) const {
    return trained ? slots() * elements * SizeOf(dtype) : 0;
  }
  // Of both: all that a server holds, unless it sums gradients.
  constexpr int64_t HeldBytes(int64_t elements, Dtype dtype) const {
    return Bytes(elements) + SlotBytes(elements, dtype);
  }
  constexpr int64_t WireBytes(v1::Field field, int64_t elements, Dtype dtype) const {
    return field == v1::FIELD_STATE ? Bytes(elements) : elements * SizeOf(WireDtype(field, dtype));
  }

  constexpr int64_t slots() const { return early_weights ? 2 : 1; }

  // Whether the field can be pushed or pulled.
  constexpr bool Has(v1::Field field) const {
    if (IsSlotField(field)) return trained;
    return field == v1::FIELD_STATE || IndexOf(field) < std::ssize(arrays);
  }
  constexpr int64_t IndexOf(v1::Field array) const {
    return std::ranges::find(arrays, array) - arrays.begin();
  }

  std::string_view rule_name;
  // The field by which each array is read and written, in their order in memory, in FIELD_STATE and
  // in files. The masters come first.
  std::span<const v1::Field> arrays;
  // It takes gradients and gives weights, so its chunks have a slot and its rule an UpdateRule.
  bool trained = true;
  bool early_weights = false;  // As in v1::Tensor.
};

inline constexpr std::array kAdamArrays = {v1::FIELD_MASTER, v1::FIELD_EXP_AVG,
                                           v1::FIELD_EXP_AVG_SQ};
inline constexpr std::array kMastersAlone = {v1::FIELD_MASTER};

// By v1::Rule.
inline constexpr std::array kStateLayouts = {
    StateLayout{.rule_name = "adam", .arrays = kAdamArrays},
    StateLayout{.rule_name = "raw_bytes", .arrays = kMastersAlone, .trained = false},
};
static_assert(kStateLayouts.size() == v1::Rule_ARRAYSIZE);

// The same, for tensors with early weights.
inline constexpr std::array kEarlyLayouts = [] {
  std::array layouts = kStateLayouts;
  for (StateLayout& layout : layouts) layout.early_weights = layout.trained;
  return layouts;
}();

// It sizes the buffers that must take any chunk.
inline constexpr StateLayout kLargestLayout =
    std::ranges::max(kStateLayouts, {}, [](const StateLayout& layout) { return layout.Bytes(1); });

// Refuses a rule that this version does not have.
absl::Status CheckRule(v1::Rule rule);
// Refuses a rule, which has been checked, that the server does not list.
absl::Status CheckServerHas(v1::Rule rule, const v1::DescribeReply& server);

// The rule has been checked.
constexpr const StateLayout& LayoutOf(v1::Rule rule, bool early_weights = false) {
  return (early_weights ? kEarlyLayouts : kStateLayouts)[rule];
}
inline const StateLayout& LayoutOf(const v1::Tensor& tensor) {
  return LayoutOf(tensor.rule(), tensor.early_weights());
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_
