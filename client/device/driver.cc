#include "client/device/driver.h"

#include <dlfcn.h>

#include "common/base/status.h"

namespace farstep::client {
namespace {

template <typename Function>
absl::Status Find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function != nullptr) return absl::OkStatus();
  return OutOfOrder("the CUDA driver has no {}; install a newer one", symbol);
}

absl::StatusOr<Driver> Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return OutOfOrder("this host has no CUDA driver ({})", dlerror());
  Driver driver;
#define FARSTEP_QUOTE(symbol) #symbol
#define FARSTEP_FIND(name) FARSTEP_RETURN_IF_ERROR(Find(library, FARSTEP_QUOTE(name), driver.name));
  FARSTEP_DRIVER_FUNCTIONS(FARSTEP_FIND)
#undef FARSTEP_FIND
#define FARSTEP_FIND(name) Find(library, FARSTEP_QUOTE(name), driver.name).IgnoreError();
  FARSTEP_OPTIONAL_DRIVER_FUNCTIONS(FARSTEP_FIND)
#undef FARSTEP_FIND
#undef FARSTEP_QUOTE
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto* const kDriver = new absl::StatusOr<Driver>(Load());
  if (!kDriver->ok()) return kDriver->status();
  return &**kDriver;
}

}  // namespace farstep::client
