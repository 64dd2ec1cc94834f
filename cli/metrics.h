#ifndef FARSTEP_CLI_METRICS_H_
#define FARSTEP_CLI_METRICS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/server.h"
#include "server/transport/listener.h"

namespace farstep::cli {

// Serves a server's figures to Prometheus, at /metrics, until it is destroyed. They are read at
// each scrape, so a job's series end with the job.
class Metrics {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. The other two outlive the result.
  static absl::StatusOr<std::unique_ptr<Metrics>> Start(const std::string& address,
                                                        server::Server& server,
                                                        const server::Listener& listener);
  virtual ~Metrics() = default;

  // With the port that was bound.
  virtual const std::string& address() const = 0;
};

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_METRICS_H_
