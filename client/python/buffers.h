#ifndef FARSTEP_CLIENT_PYTHON_BUFFERS_H_
#define FARSTEP_CLIENT_PYTHON_BUFFERS_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "farstep/job.h"

namespace farstep::python {

// From the `_Buffers` of farstep/_native.pyi.
inline std::vector<Buffer> Buffers(const nanobind::tuple& columns) {
  using Runs = std::optional<std::tuple<int64_t, int64_t, int64_t, int64_t>>;
  using Stream = std::optional<std::tuple<int, uintptr_t>>;
  const auto tensors = nanobind::cast<std::vector<int>>(columns[0]);
  const auto addresses = nanobind::cast<std::vector<uintptr_t>>(columns[1]);
  const auto regions = nanobind::cast<std::vector<Runs>>(columns[2]);
  const auto gpus = nanobind::cast<std::vector<Stream>>(columns[3]);
  std::vector<Buffer> buffers(tensors.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    // NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives addresses as integers.
    buffers[i] = {.tensor = tensors[i], .data = reinterpret_cast<void*>(addresses.at(i))};
    if (const Stream& gpu = gpus.at(i)) {
      buffers[i].gpu = Gpu{get<0>(*gpu), reinterpret_cast<void*>(get<1>(*gpu))};
    }
    // NOLINTEND(performance-no-int-to-ptr)
    if (const Runs& runs = regions.at(i)) {
      const auto [offset, run, stride, count] = *runs;
      buffers[i].region = Region{offset, run, stride, count};
    }
  }
  return buffers;
}

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_BUFFERS_H_
