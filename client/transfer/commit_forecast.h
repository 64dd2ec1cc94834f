#ifndef FARSTEP_CLIENT_TRANSFER_COMMIT_FORECAST_H_
#define FARSTEP_CLIENT_TRANSFER_COMMIT_FORECAST_H_

#include <memory>
#include <unordered_map>

#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

// The groups that an attempt's record is likely to have, which its pushes pass on to the servers.
// Not thread-safe.
class CommitForecast {
 public:
  // `step` is what this rank will probably propose, and `progress` that of the last commit.
  void Set(const v1::StepProposal& step, const v1::Progress& progress);
  // Null if there is none, or it is too likely to be wrong.
  std::shared_ptr<const v1::Group> For(int tensor) const;
  // Compares it with what is proposed in the end. A script that sets its options after backward is
  // likely to do so again.
  void Judge(const v1::StepProposal& step);
  void Clear() { groups_.clear(); }

 private:
  std::unordered_map<int, std::shared_ptr<const v1::Group>> groups_;  // By tensor.
  double loss_scale_ = 1;
  bool last_clipped_ = false;
  bool last_wrong_ = false;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_COMMIT_FORECAST_H_
