// Takes the place of cuda.cc in a build without the CUDA Toolkit.

#include "client/device/device.h"
#include "common/base/status.h"

namespace farstep::client {

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  return OutOfOrder(
      "cuda:{}: this Farstep was built without the CUDA path; build it with nvcc on the PATH",
      index);
}

bool BuiltWithCuda() { return false; }

}  // namespace farstep::client
