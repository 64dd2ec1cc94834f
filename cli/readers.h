// What `farstep status` and the metrics say of a job's readers.

#ifndef FARSTEP_CLI_READERS_H_
#define FARSTEP_CLI_READERS_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "farstep/v1/optimizer.pb.h"

namespace farstep::cli {

// Of the newest version on offer.
inline std::optional<int64_t> PublishedStep(const v1::JobSummary& job) {
  if (job.publications().empty()) return std::nullopt;
  return job.publications().rbegin()->step();
}

inline std::optional<int64_t> StepOf(const v1::ReaderSummary& reader) {
  return reader.step() < 0 ? std::nullopt : std::optional(reader.step());
}

// After a rewind a reader may be ahead, which counts as no lag.
inline int64_t LagBehind(int64_t published, int64_t step) {
  return std::max<int64_t>(published - step, 0);
}

inline std::optional<int64_t> LagOf(const v1::JobSummary& job, const v1::ReaderSummary& reader) {
  const std::optional<int64_t> newest = PublishedStep(job);
  if (!newest || !StepOf(reader)) return std::nullopt;
  return LagBehind(*newest, reader.step());
}

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_READERS_H_
