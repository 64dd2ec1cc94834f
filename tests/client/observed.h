#ifndef FARSTEP_TESTS_CLIENT_OBSERVED_H_
#define FARSTEP_TESTS_CLIENT_OBSERVED_H_

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/endpoint.h"
#include "farstep/job.h"

namespace farstep {

// Passes calls on, and lets a test see or change each one's messages afterwards.
class Observed final : public Endpoint {
 public:
  using Observer = std::function<void(const Call&)>;

  static JobOptions Through(JobOptions options, const Observer& observer) {
    options.connect = [inner = options.connect, observer](const std::string& address) {
      return std::make_shared<Observed>(inner(address), observer);
    };
    return options;
  }

  Observed(std::shared_ptr<Endpoint> inner, Observer observer)
      : inner_(std::move(inner)), observer_(std::move(observer)) {}

  int Lanes() const override { return inner_->Lanes(); }
  absl::Status Invoke(const Call& call) override {
    FARSTEP_RETURN_IF_ERROR(inner_->Invoke(call));
    observer_(call);
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<Endpoint> inner_;
  const Observer observer_;
};

}  // namespace farstep

#endif  // FARSTEP_TESTS_CLIENT_OBSERVED_H_
