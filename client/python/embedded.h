#ifndef FARSTEP_CLIENT_PYTHON_EMBEDDED_H_
#define FARSTEP_CLIENT_PYTHON_EMBEDDED_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/endpoint.h"

namespace farstep::python {

// A server inside the trainer's process.
class Embedded {
 public:
  // With `listen`, the other ranks of the node reach it on a loopback port. With a `spill_dir`, the
  // state that does not fit in `memory` goes there.
  static absl::StatusOr<std::unique_ptr<Embedded>> Start(bool listen, const std::string& spill_dir,
                                                         int64_t memory);
  virtual ~Embedded() = default;

  // For this process's own calls. It outlives the listener if it is held.
  virtual std::shared_ptr<Endpoint> endpoint() const = 0;
  virtual std::string address() const = 0;
  // Whether any rank is still connected to a job.
  virtual bool InUse() const = 0;
};

}  // namespace farstep::python

#endif  // FARSTEP_CLIENT_PYTHON_EMBEDDED_H_
