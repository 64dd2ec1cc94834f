// A tensor's whole state under any rule, in guarded arrays.

#ifndef FARSTEP_TESTS_KERNELS_RULE_TENSOR_H_
#define FARSTEP_TESTS_KERNELS_RULE_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "farstep/dtype.h"
#include "kernels/cpu/moments.h"
#include "kernels/cpu/update.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {

// Starts as zeroed memory. The arrays that the rule lacks are null.
struct RuleTensor {
  RuleTensor(Rule rule, MomentFormat format, int64_t size, Dtype gradient_dtype = Dtype::kFp32,
             Dtype weight_dtype = Dtype::kFp32, int64_t offset = 0)
      : rule(rule),
        format(format),
        gradient(gradient_dtype, size, offset),
        master(Dtype::kFp32, size, offset * 3 % 16),
        average(Dtype::kFp32, size, offset * 5 % 16),
        weight(weight_dtype, size, offset * 11 % 32) {
    for (int k = 0; k < MomentCount(rule); ++k) {
      stored.emplace_back(Dtype::kBf16, MomentBytes(format, size) / 2, offset * (k + 1) % 16 * 2);
    }
  }

  int64_t size() const { return master.size(); }

  RuleSpans Spans(int64_t first, int64_t length) {
    RuleSpans spans{.first = first,
                    .size = length,
                    .gradient = gradient.data(first),
                    .gradient_dtype = gradient.dtype(),
                    .master = master.floats(first),
                    .format = format,
                    .average = average.floats(first),
                    .weight = weight.data(first),
                    .weight_dtype = weight.dtype()};
    for (size_t k = 0; k < stored.size(); ++k) {
      spans.moments[k] = stored[k].data(MomentBytes(format, first) / 2);
    }
    return spans;
  }
  RuleSpans Spans() { return Spans(0, size()); }

  std::vector<float> Moment(int k) {
    std::vector<float> values(size());
    DecodeMoments(stored[k].data(), format, SignOf(rule, k), 0, size(), values.data());
    return values;
  }
  void SetMoment(int k, const std::vector<float>& values) {
    EncodeMoments(values.data(), size(), format, SignOf(rule, k), stored[k].data());
  }

  // Of all but the gradient and the weights.
  std::vector<std::vector<uint32_t>> StateBits() const {
    std::vector<std::vector<uint32_t>> bits = {master.AllBits(), average.AllBits()};
    for (const Array& moment : stored) bits.push_back(moment.AllBits());
    return bits;
  }

  Rule rule;
  MomentFormat format;
  Array gradient, master, average, weight;
  std::deque<Array> stored;
};

}  // namespace farstep::kernels

#endif  // FARSTEP_TESTS_KERNELS_RULE_TENSOR_H_
