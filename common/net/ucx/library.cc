#include "common/net/ucx/library.h"

#include <dlfcn.h>

#include <csignal>
#include <cstdlib>
#include <map>

#include "common/base/status.h"

namespace farstep::ucx {
namespace {

template <typename Function>
absl::Status Find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function != nullptr) return absl::OkStatus();
  return Error(absl::StatusCode::kUnimplemented, "this UCX has no {}; install 1.13 or newer",
               symbol);
}

absl::StatusOr<Library> Load() {
  // UCX takes these over as it loads, and would keep a process alive after its terminal has gone.
  std::map<int, struct sigaction> handlers;
  for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
    sigaction(signal, nullptr, &handlers[signal]);
  }
  // It would log to standard output, which other programs read. Only this variable changes that.
  setenv("UCX_LOG_FILE", "stderr", /*overwrite=*/0);
  void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  for (const auto& [signal, handler] : handlers) sigaction(signal, &handler, nullptr);
  if (library == nullptr) {
    return Error(absl::StatusCode::kUnimplemented, "this host has no UCX; install libucx0 ({})",
                 dlerror());
  }
  Library ucx;
#define FARSTEP_FIND(name) FARSTEP_RETURN_IF_ERROR(Find(library, #name, ucx.name));
  FARSTEP_UCX_FUNCTIONS(FARSTEP_FIND)
#undef FARSTEP_FIND
  return ucx;
}

}  // namespace

absl::StatusOr<const Library*> Library::Get() {
  static const auto* const kLibrary = new absl::StatusOr<Library>(Load());
  if (!kLibrary->ok()) return kLibrary->status();
  return &**kLibrary;
}

absl::Status Library::Check(ucs_status_t status, const char* what, absl::StatusCode code) const {
  if (status == UCS_OK) return absl::OkStatus();
  return Error(code, "UCX cannot {}: {}", what, ucs_status_string(status));
}

}  // namespace farstep::ucx
