// The views of a job with replicas, in the folder .views of its series of checkpoints. Each is a
// file JOB-INDEX.json, which holds a View in Protobuf's JSON and never changes. A trainer records a
// view before any server hears of it, and of two trainers only one can make the next file. So a
// server that the newest file has not given up on has missed no step.

#ifndef FARSTEP_CHECKPOINT_VIEW_LOG_H_
#define FARSTEP_CHECKPOINT_VIEW_LOG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::checkpoint {

// Not thread-safe.
class ViewLog {
 public:
  ViewLog(std::string series, uint64_t job) : series_(std::move(series)), job_(job) {}

  // Those that have a record in the series.
  static std::set<uint64_t> JobsIn(const std::string& series);

  const std::string& series() const { return series_; }

  // Nothing if the job has no record there.
  absl::StatusOr<std::optional<v1::View>> ReadNewest();
  // ALREADY_EXISTS if another has recorded a view since this one last read or appended.
  absl::Status Append(const v1::View& view);
  // For a job that has been removed.
  void Erase();

 private:
  std::string NameOf(int64_t index) const;

  std::string series_;
  uint64_t job_;
  int64_t next_ = 0;
};

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_VIEW_LOG_H_
