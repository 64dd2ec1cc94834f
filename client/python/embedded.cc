#include "client/python/embedded.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "server/server.h"
#include "server/transport/listener.h"

namespace farstep::python {
namespace {

class Running final : public Embedded {
 public:
  explicit Running(const server::ServerOptions& options)
      : server_(std::make_shared<server::Server>(options)) {}
  ~Running() override { server_->Stop(); }

  absl::Status spill_status() const { return server_->spill_status(); }

  absl::Status Listen() {
    FARSTEP_ASSIGN_OR_RETURN(listener_, server::Listener::Start("127.0.0.1:0", *server_));
    return absl::OkStatus();
  }

  std::shared_ptr<Endpoint> endpoint() const override { return server_; }
  std::string address() const override { return listener_ ? listener_->address() : "(embedded)"; }

  bool InUse() const override {
    const v1::DescribeRequest request;
    v1::DescribeReply reply;
    server_->Invoke({.request = request, .reply = reply}).IgnoreError();
    return std::any_of(reply.jobs().begin(), reply.jobs().end(),
                       [](const v1::JobSummary& job) { return job.holders() > 0; });
  }

 private:
  const std::shared_ptr<server::Server> server_;
  std::unique_ptr<server::Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Embedded>> Embedded::Start(bool listen, const std::string& spill_dir,
                                                          int64_t memory) {
  server::ServerOptions options;
  if (!spill_dir.empty()) {
    auto disk = server::Disk::Open(spill_dir);
    if (!disk.ok()) return Invalid("spill: {}", MessageOf(disk.status()));
    options.spill = *std::move(disk);
    options.memory = memory;
  }
  // For reading the host's topology and memory.
  FARSTEP_RETURN_IF_ERROR(CheckSpareDescriptors(4));
  std::unique_ptr<Running> running;
  FARSTEP_RETURN_IF_ERROR(StartThreads([&] { running = std::make_unique<Running>(options); }));
  FARSTEP_RETURN_IF_ERROR(running->spill_status());
  // The line that names the kernel has been logged. The rest would only clutter a trainer's output.
  SetLeastSeverity(Severity::kNotice);
  if (listen) FARSTEP_RETURN_IF_ERROR(running->Listen());
  return running;
}

}  // namespace farstep::python
