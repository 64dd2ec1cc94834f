#ifndef FARSTEP_CLI_METRICS_ENDPOINT_H_
#define FARSTEP_CLI_METRICS_ENDPOINT_H_

#include <prometheus/collectable.h>

#include <memory>

#include "absl/status/statusor.h"
#include "cli/metrics.h"
#include "common/net/address.h"

namespace farstep::cli {

// Serves `source` at /metrics, with the `exposer_*` series about the scrapes themselves. It stands
// in for prometheus::Exposer, whose HTTP library Debian builds without IPv6.
absl::StatusOr<std::unique_ptr<Metrics>> ServeMetrics(
    const Address& address, std::unique_ptr<prometheus::Collectable> source);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_METRICS_ENDPOINT_H_
