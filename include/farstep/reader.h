// Reads the weights that a running job publishes (JobOptions::publish_every, Job::Publish).
//
//   auto reader = farstep::Reader::Open({.servers = {"a:7070", "b:7070"}, .job = "run-7"});
//   for (int64_t step = -1; (*reader)->Wait(step, 600).ok();) {
//     auto snapshot = (*reader)->Lease();
//     absl::Status status = (*snapshot)->Update(weights);
//     step = (*snapshot)->step();
//   }
//
// A reader never fences, stalls or fails the job's trainers. It follows the job by its name,
// through their restarts, moves, and restores from a checkpoint. Errors are those of farstep/job.h,
// and:
//   NOT_FOUND            there is no such job, or it has published nothing
//   FAILED_PRECONDITION  among others, a snapshot has lost its lease; IsLeaseLost tells
//   PERMISSION_DENIED    never to a reader, for which a read-only token is enough
// One thread at a time may call a reader and its snapshots.

#ifndef FARSTEP_READER_H_
#define FARSTEP_READER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "farstep/job.h"

namespace farstep {

// Those that JobOptions has too mean the same.
struct ReaderOptions {
  // It is enough to list one of the job's, if the others answer at the addresses that its trainers
  // use.
  std::vector<std::string> servers;
  std::string job;
  std::string label;  // What status calls this reader. By default this host and process.
  Credentials credentials;
  Transport transport = Transport::kAuto;
  double timeout = 300;
  bool pin_memory = true;
  std::function<bool()> interrupted;
  std::function<std::shared_ptr<Endpoint>(const std::string& address)> connect;
  std::function<absl::StatusOr<std::unique_ptr<client::Device>>(int index)> open_gpu;
};

// The weights of exactly one step, on all servers, however slowly they are read. A job keeps two
// versions, and replaces a leased one only if the other is leased too, or if its reader has been
// silent for a minute. Reading it then fails. Must not outlive its reader.
class Snapshot {
 public:
  virtual ~Snapshot() = default;

  virtual int64_t step() const = 0;
  // Names the content. After a job has gone back to a checkpoint, a step can have another.
  virtual uint64_t id() const = 0;
  // The trained tensors. A Buffer's `tensor` is an index into these.
  virtual const std::vector<TensorSpec>& tensors() const = 0;

  // Fills the buffers, in their tensors' dtypes. With `average`, a tensor that has one gives that.
  absl::Status Read(std::span<const Buffer> weights, bool average = false) {
    return Pull(weights, average, /*deltas=*/false);
  }
  // The same, but where a buffer still holds what the last Update left, and that was the version
  // before this one, only the change travels. After a failure the buffers may hold parts of both.
  absl::Status Update(std::span<const Buffer> weights, bool average = false) {
    return Pull(weights, average, /*deltas=*/true);
  }

 private:
  virtual absl::Status Pull(std::span<const Buffer> weights, bool average, bool deltas) = 0;
};

bool IsLeaseLost(const absl::Status& status);

class Reader {
 public:
  // Checks that a server answers. The job need not exist yet.
  static absl::StatusOr<std::unique_ptr<Reader>> Open(ReaderOptions options);
  virtual ~Reader() = default;

  // Returns the newest published step, once that is above `after`. Fails with DEADLINE_EXCEEDED
  // after so many seconds, which may be infinite. When a job goes back to a checkpoint, the steps
  // that it has given up are no longer published.
  virtual absl::StatusOr<int64_t> Wait(int64_t after, double seconds) = 0;

  // Of the newest published step.
  virtual absl::StatusOr<std::unique_ptr<Snapshot>> Lease() = 0;

  // As Job::ReserveGpu.
  virtual absl::Status ReserveGpu(int index) = 0;

  // The bytes of weights and deltas that it has received.
  virtual int64_t pulled() const = 0;
};

}  // namespace farstep

#endif  // FARSTEP_READER_H_
