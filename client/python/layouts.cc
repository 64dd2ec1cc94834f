#include "client/python/layouts.h"

#include <nanobind/stl/vector.h>

#include "checkpoint/convert.h"
#include "client/base/proto_convert.h"
#include "client/python/calls.h"
#include "common/base/status.h"
#include "common/protocol/state_layout.h"

namespace farstep::python {
namespace {

namespace nb = nanobind;

constexpr std::array kStateNames = {"MASTER",          "EXP_AVG", "EXP_AVG_SQ", "MAX_EXP_AVG_SQ",
                                    "MOMENTUM_BUFFER", "SUM",     "AVERAGE"};

const StateLayout& LayoutFor(Rule rule, Moments moments, bool average) {
  return LayoutOf(static_cast<v1::Rule>(rule), static_cast<v1::Moments>(moments), average);
}

double ServerBytes(Rule rule, Moments moments, bool average) {
  const StateLayout& layout = LayoutFor(rule, moments, average);
  return static_cast<double>(layout.HeldBytes(kChunkElements, Dtype::kBf16)) / kChunkElements;
}

std::vector<State> StateArrays(Rule rule, bool average) {
  std::vector<State> states;
  for (const StateArray& array : LayoutFor(rule, Moments::kFp32, average).arrays()) {
    states.push_back(client::FromWire(array.field));
  }
  return states;
}

nb::bytes DecodeState(const nb::bytes& stored, int64_t size, Rule rule, Moments moments,
                      bool average) {
  const auto decoded = Unlocked([&]() -> absl::StatusOr<std::vector<std::byte>> {
    const StateLayout& layout = LayoutFor(rule, moments, average);
    if (size < 1 || size > kChunkElements ||
        std::cmp_not_equal(stored.size(), layout.Bytes(size))) {
      return Invalid("{} bytes are not a chunk of {} elements of {}", stored.size(), size,
                     layout.Name());
    }
    return checkpoint::Convert({static_cast<const std::byte*>(stored.data()), stored.size()}, size,
                               layout, LayoutFor(rule, Moments::kFp32, average));
  });
  return nb::bytes(decoded.data(), decoded.size());
}

}  // namespace

void BindLayouts(nb::module_& module) {
  nb::enum_<Rule>(module, "Rule")
      .value("ADAM", Rule::kAdam)
      .value("RAW_BYTES", Rule::kRawBytes)
      .value("AMSGRAD", Rule::kAmsgrad)
      .value("SGD", Rule::kSgd)
      .value("MOMENTUM_SGD", Rule::kMomentumSgd)
      .value("LION", Rule::kLion)
      .value("ADAGRAD", Rule::kAdagrad);
  nb::enum_<Moments>(module, "Moments")
      .value("FP32", Moments::kFp32)
      .value("BF16", Moments::kBf16)
      .value("INT8", Moments::kInt8);
  nb::enum_<State> states(module, "State");
  for (size_t i = 0; i < kStateNames.size(); ++i)
    states.value(kStateNames[i], static_cast<State>(i));
  module.def("server_bytes", ServerBytes);
  module.def("state_arrays", StateArrays);
  module.def("decode_state", DecodeState);
}

}  // namespace farstep::python
