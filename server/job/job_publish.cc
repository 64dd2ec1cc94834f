// How a job gives its Publisher the memory and the moment for a version.

#include "common/base/status.h"
#include "server/job/job.h"

namespace farstep::server {

absl::Status Job::AdmitCopies(const v1::PublishRequest& request) {
  const MutexLock admitting(admission_);
  Tensors lacking;
  std::vector<std::unique_ptr<PublishedCopies>> freed;  // After the lock.
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
    for (const auto& tensor : core_.tensors) {
      if (!request.give_back()) {
        if (NeedsCopies(*tensor)) lacking.push_back(tensor);
      } else if (!publisher_.Uses(*tensor)) {
        for (const auto& chunk : tensor->chunks) freed.push_back(std::move(chunk->published));
      }
    }
  }
  if (lacking.empty()) return absl::OkStatus();
  FARSTEP_ASSIGN_OR_RETURN(const auto block, AdmitPublished(lacking, storage_, workers_.nodes()));
  const MutexLock lock(core_.mutex);
  AddPublished(lacking, block, workers_.nodes());
  return absl::OkStatus();
}

absl::Status Job::Publish(const v1::PublishRequest& request, v1::PublishReply&, const Call& call) {
  if (!request.has_publication()) return AdmitCopies(request);
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(snapshots_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
        if (publisher_.IsRepeat(request.publication())) return true;
        FARSTEP_RETURN_IF_ERROR(core_.machine.CheckVersion(request.version()));
        if (core_.machine.sealed() || core_.machine.record()->progress().loading()) {
          return OutOfOrder("a job cannot publish in the middle of a step or a load");
        }
        return !publisher_.copying() && core_.writes_under_way == 0;
      },
      [] { return "the last version to be copied"; }));
  publisher_.Begin(request.publication(), core_.machine.record()->progress().step(), core_.tensors);
  return absl::OkStatus();
}

void Job::PublishCommit(const v1::Progress& before) {
  const v1::Record& record = *core_.machine.record();
  const v1::Progress& after = record.progress();
  if (after.loading() || after.step() < before.step()) publisher_.Withdraw();
  if (!record.tensors().empty()) publisher_.Outdate();
  if (record.has_publication()) publisher_.Begin(record.publication(), after.step(), core_.tensors);
}

}  // namespace farstep::server
