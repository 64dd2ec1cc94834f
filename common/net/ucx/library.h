// UCX, loaded on demand, so that Farstep runs on hosts that have none.

#ifndef FARSTEP_COMMON_NET_UCX_LIBRARY_H_
#define FARSTEP_COMMON_NET_UCX_LIBRARY_H_

#include <ucp/api/ucp.h>

#include <memory>

#include "absl/status/statusor.h"
#include "common/net/ucx/drivers.h"
#include "common/net/ucx/session.h"

#define FARSTEP_UCX_FUNCTIONS(X)    \
  X(ucp_am_data_release)            \
  X(ucp_am_recv_data_nbx)           \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_context_query)              \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_ep_flush_nbx)               \
  X(ucp_ep_print_info)              \
  X(ucp_init_version)               \
  X(ucp_mem_map)                    \
  X(ucp_mem_print_info)             \
  X(ucp_mem_unmap)                  \
  X(ucp_request_check_status)       \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_query)               \
  X(ucp_worker_release_address)     \
  X(ucp_worker_set_am_recv_handler) \
  X(ucp_worker_signal)              \
  X(ucs_status_string)

namespace farstep::ucx {

struct Library {
  // Loads it at the first call, for the life of the process. Thread-safe.
  static absl::StatusOr<const Library*> Get();

  // `what` completes "UCX cannot".
  absl::Status Check(ucs_status_t status, const char* what,
                     absl::StatusCode code = absl::StatusCode::kUnimplemented) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is declared.
#define FARSTEP_DECLARE(name) decltype(&::name) name = nullptr;
  FARSTEP_UCX_FUNCTIONS(FARSTEP_DECLARE)
#undef FARSTEP_DECLARE
};

absl::StatusOr<std::shared_ptr<Session>> StartSession(const Library& ucx,
                                                      std::shared_ptr<ucp_context> context,
                                                      std::shared_ptr<Drivers> drivers,
                                                      Session::Inbox inbox);

// UCX aborts the process if it finds no descriptor at certain points of opening a context, a worker
// or an endpoint. This many leave room for several devices, and for others that open at once.
inline constexpr int kSpareDescriptors = 64;

}  // namespace farstep::ucx

#endif  // FARSTEP_COMMON_NET_UCX_LIBRARY_H_
