#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/net/ucx/library.h"

namespace farstep::ucx {
namespace {

bool NamesSharedMemory(const char* transports) {
  if (transports == nullptr || *transports == '^') return false;
  const std::set<std::string> names = absl::StrSplit(transports, ',');
  return std::ranges::any_of(std::array{"sm", "shm", "mm", "posix", "sysv"},
                             [&](const char* name) { return names.contains(name); });
}

// For a value of UCX_TLS that does not name it.
std::string WithoutSharedMemory(const char* transports) {
  const std::string given = transports == nullptr ? "all" : transports;
  if (given == "all") return "^mm";
  return given.starts_with('^') ? given + ",mm" : given;
}

class OpenContext final : public Context {
 public:
  OpenContext(const Library& ucx, ucp_context_h context)
      : ucx_(ucx), context_(context, ucx.ucp_cleanup) {}

  // CUDA among the memory types means only that UCX can tell such memory from the host's. Whether a
  // card can read it depends on the peer-memory module or dma-buf, the GPU and UCX's settings, and
  // UCX has no query for that.
  std::string ProbeGpuMemory() override {
    ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (ucx_.ucp_context_query(context_.get(), &attributes) != UCS_OK ||
        (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) == 0) {
      return "";
    }
    std::array<char, 4096> text{};
    if (FILE* stream = fmemopen(text.data(), text.size() - 1, "w")) {
      ucx_.ucp_mem_print_info("2m,cuda", context_.get(), stream);
      fclose(stream);
    }
    return text.data();
  }

  absl::StatusOr<std::shared_ptr<Session>> NewSession(Session::Inbox inbox) override {
    return StartSession(ucx_, context_, drivers_, std::move(inbox));
  }

  absl::StatusOr<std::shared_ptr<void>> Register(std::span<std::byte> memory) override {
    const ucp_mem_map_params_t params{
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = memory.data(),
        .length = memory.size()};
    ucp_mem_h handle = nullptr;
    FARSTEP_RETURN_IF_ERROR(ucx_.Check(ucx_.ucp_mem_map(context_.get(), &params, &handle),
                                       "register a buffer (is `ulimit -l` too low?)",
                                       absl::StatusCode::kResourceExhausted));
    return std::shared_ptr<void>(handle, [&ucx = ucx_, context = context_](ucp_mem_h mapped) {
      ucx.ucp_mem_unmap(context.get(), mapped);
    });
  }

 private:
  const Library& ucx_;
  const std::shared_ptr<ucp_context> context_;
  const std::shared_ptr<Drivers> drivers_ = std::make_shared<Drivers>();
};

}  // namespace

absl::StatusOr<std::shared_ptr<Context>> Context::Open(bool loopback) {
  FARSTEP_RETURN_IF_ERROR(CheckSpareDescriptors(kSpareDescriptors));
  // It also aborts without its one thread, for which the connections' own may compete.
  FARSTEP_RETURN_IF_ERROR(CheckSpareThreads(4));
  FARSTEP_ASSIGN_OR_RETURN(const Library* ucx, Library::Get());
  ucp_config_t* config = nullptr;
  FARSTEP_RETURN_IF_ERROR(
      ucx->Check(ucx->ucp_config_read(nullptr, nullptr, &config), "read its UCX_* variables"));
  const absl::Cleanup release = [&] { ucx->ucp_config_release(config); };
  const auto prefer = [&](const std::string& name, const char* value) {
    if (std::getenv(("UCX_" + name).c_str()) == nullptr) {
      ucx->ucp_config_modify(config, name.c_str(), value);
    }
  };
  if (loopback) prefer("NET_DEVICES", "lo");
  // Otherwise UCX passes its shared memory over for endpoints that report a peer's failure. Only
  // on request, since in that mode it is slower than TCP.
  const char* transports = std::getenv("UCX_TLS");
  if (NamesSharedMemory(transports)) {
    prefer("MM_ERROR_HANDLING", "y");
  } else {
    // Each worker would still make segments, and a kill before it unlinks them leaves them behind.
    ucx->ucp_config_modify(config, "TLS", WithoutSharedMemory(transports).c_str());
  }

  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  FARSTEP_RETURN_IF_ERROR(
      ucx->Check(ucx->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
                 "open the devices that UCX_TLS and UCX_NET_DEVICES allow"));
  return std::make_shared<OpenContext>(*ucx, context);
}

}  // namespace farstep::ucx
