// What a server keeps for each element of a tensor, which depends on the tensor's update rule, on
// the format of its moments, and on whether it has an average. Whatever places, admits, spills,
// copies or saves state takes its sizes from here.

#ifndef FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_
#define FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "farstep/dtype.h"
#include "farstep/types.h"
#include "farstep/v1/optimizer.pb.h"
#include "kernels/cpu/update.h"

namespace farstep {

// The type of the masters and the average, and that in which any one array of state travels.
inline constexpr Dtype kStateDtype = Dtype::kFp32;

// Whether the field travels in the tensor's own dtype, and is no array of its state.
constexpr bool IsModelField(v1::Field field) {
  return field == v1::FIELD_GRADIENT || field == v1::FIELD_WEIGHT ||
         field == v1::FIELD_AVERAGE_WEIGHT;
}

// The type in which a field of a tensor of `dtype` travels.
constexpr Dtype WireDtype(v1::Field field, Dtype dtype) {
  return IsModelField(field) ? dtype : kStateDtype;
}

struct RuleFacts {
  std::string_view name;
  kernels::Rule kernel = {};
  // In the order in which the kernel takes them.
  std::array<v1::Field, kernels::kMostMoments> moments = {};
  // It takes gradients and gives weights, so its chunks have a slot.
  bool trained = true;
};

// By v1::Rule.
inline constexpr std::array kRules = {
    RuleFacts{"adam", kernels::Rule::kAdam, {v1::FIELD_EXP_AVG, v1::FIELD_EXP_AVG_SQ}},
    RuleFacts{.name = "raw_bytes", .kernel = kernels::Rule::kSgd, .trained = false},
    RuleFacts{"amsgrad",
              kernels::Rule::kAmsgrad,
              {v1::FIELD_EXP_AVG, v1::FIELD_EXP_AVG_SQ, v1::FIELD_MAX_EXP_AVG_SQ}},
    RuleFacts{"sgd", kernels::Rule::kSgd},
    RuleFacts{"momentum_sgd", kernels::Rule::kMomentumSgd, {v1::FIELD_MOMENTUM_BUFFER}},
    RuleFacts{"lion", kernels::Rule::kLion, {v1::FIELD_EXP_AVG}},
    RuleFacts{"adagrad", kernels::Rule::kAdagrad, {v1::FIELD_SUM}},
};
static_assert(kRules.size() == v1::Rule_ARRAYSIZE);

struct StateArray {
  // With the padding that keeps the next array aligned.
  constexpr int64_t Bytes(int64_t elements) const {
    return (kernels::MomentBytes(format, elements) + 3) / 4 * 4;
  }

  v1::Field field = v1::FIELD_MASTER;
  kernels::MomentFormat format = kernels::MomentFormat::kFp32;
  kernels::MomentSign sign = kernels::MomentSign::kSigned;
};

class StateLayout {
 public:
  // The rule and the moments have been checked. A rule without moments ignores their format.
  constexpr explicit StateLayout(v1::Rule rule = v1::RULE_ADAM,
                                 v1::Moments moments = v1::MOMENTS_FP32, bool average = false,
                                 bool early_weights = false)
      : rule_(rule),
        moments_(kernels::MomentCount(kernel()) > 0 ? moments : v1::MOMENTS_FP32),
        average_(average),
        early_weights_(early_weights && trained()) {
    if (average) arrays_[count_++] = {v1::FIELD_AVERAGE};
    for (int i = 0; i < kernels::MomentCount(kernel()); ++i) {
      arrays_[count_++] = {kRules[rule].moments[i], format(), kernels::SignOf(kernel(), i)};
    }
  }

  constexpr v1::Rule rule() const { return rule_; }
  constexpr v1::Moments moments() const { return moments_; }
  constexpr bool average() const { return average_; }
  constexpr bool early_weights() const { return early_weights_; }  // As in v1::Tensor.
  constexpr bool trained() const { return kRules[rule_].trained; }
  constexpr kernels::Rule kernel() const { return kRules[rule_].kernel; }
  constexpr kernels::MomentFormat format() const {
    return static_cast<kernels::MomentFormat>(moments_);
  }
  // In their order in memory, in FIELD_STATE and in files: masters, any average, and the moments.
  constexpr std::span<const StateArray> arrays() const { return {arrays_.data(), count_}; }

  // Of the arrays, as they travel together, are spilled and are saved.
  constexpr int64_t Bytes(int64_t elements) const {
    int64_t bytes = 0;
    for (const StateArray& array : arrays()) bytes += array.Bytes(elements);
    return bytes;
  }
  // Of the slots, which never leave memory.
  constexpr int64_t SlotBytes(int64_t elements, Dtype dtype) const {
    return trained() ? slots() * elements * SizeOf(dtype) : 0;
  }
  // Of both: all that a server holds, unless it sums gradients.
  constexpr int64_t HeldBytes(int64_t elements, Dtype dtype) const {
    return Bytes(elements) + SlotBytes(elements, dtype);
  }
  constexpr int64_t WireBytes(v1::Field field, int64_t elements, Dtype dtype) const {
    return field == v1::FIELD_STATE ? Bytes(elements) : elements * SizeOf(WireDtype(field, dtype));
  }

  constexpr int64_t slots() const { return early_weights_ ? 2 : 1; }

  // Whether the field can be pushed or pulled.
  constexpr bool Has(v1::Field field) const {
    if (IsModelField(field)) return trained();
    return field == v1::FIELD_STATE || IndexOf(field) < std::ssize(arrays());
  }
  constexpr int64_t IndexOf(v1::Field array) const {
    return std::ranges::find(arrays(), array, &StateArray::field) - arrays().begin();
  }

  // Whether the two store the same arrays in the same way.
  constexpr bool SameState(const StateLayout& other) const {
    return rule_ == other.rule_ && moments_ == other.moments_ && average_ == other.average_;
  }
  // fp32 Adam without an average, which every release has.
  constexpr bool IsDefault() const { return SameState(StateLayout()); }

  // Such as "adam", or "lion, int8 moments, average".
  std::string Name() const;

 private:
  v1::Rule rule_;
  v1::Moments moments_;
  bool average_;
  bool early_weights_;
  std::array<StateArray, 2 + kernels::kMostMoments> arrays_ = {};
  size_t count_ = 1;
};

// It sizes the buffers that must take any chunk.
inline constexpr int64_t kMaxChunkBytes =
    StateLayout(v1::RULE_AMSGRAD, v1::MOMENTS_FP32, /*average=*/true).Bytes(kChunkElements);

// Refuses what this version does not have, and what makes no sense together.
absl::Status CheckLayout(v1::Rule rule, v1::Moments moments, bool average);
// Refuses a layout that the server does not list.
absl::Status CheckServerHas(const StateLayout& layout, const v1::DescribeReply& server);

// The arguments have been checked. Equal layouts have one address, for the life of the process.
const StateLayout& LayoutOf(v1::Rule rule, v1::Moments moments = v1::MOMENTS_FP32,
                            bool average = false, bool early_weights = false);
inline const StateLayout& LayoutOf(const v1::Tensor& tensor) {
  return LayoutOf(tensor.rule(), tensor.moments(), tensor.average(), tensor.early_weights());
}
inline const StateLayout& LayoutOf(const v1::Range& range) {
  return LayoutOf(range.rule(), range.moments(), range.average());
}

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_STATE_LAYOUT_H_
