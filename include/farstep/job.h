// The trainer's side of Farstep.
//
//   auto job = farstep::Job::Open({.servers = {"a:7070", "b:7070"}});
//   auto ids = (*job)->Add({{.name = "w", .shape = {4096, 4096}, .dtype = Dtype::kBf16}});
//   const farstep::Parameter parameters[] = {{.tensor = (*ids)[0], .weight = w, .gradient = g}};
//   for (;;) {
//     Backward(w, g);
//     auto result = (*job)->Step(parameters, {.groups = {{.lr = 1e-5}}, .max_grad_norm = 1});
//   }
//
// Step is AdoptEdits, Push, Commit and Pull in turn. A trainer that overlaps transfers with its own
// work calls those itself. For tensors on a GPU, call ReserveGpu once and set each one's `gpu`.
//
// Errors:
//   INVALID_ARGUMENT, FAILED_PRECONDITION  a mistake in the call, or an error of CUDA's
//   RESOURCE_EXHAUSTED                     memory is short; the job is as it was
//   UNAVAILABLE, DEADLINE_EXCEEDED         a server, a rank or a GPU did not answer in time
//   NOT_FOUND, DATA_LOSS                   a server has lost the job
//   UNAUTHENTICATED                        a server wants a token, or another one
//   ALREADY_EXISTS                         the job's name is taken
//   ABORTED                                another trainer took the job over, or a rank has failed
//   OUT_OF_RANGE                           gradients are not finite, and skipping has not helped
//   UNKNOWN                                a checkpoint cannot be read or written, or is damaged
//   CANCELLED                              JobOptions::interrupted said so
// After any of them a step has applied on every server or will on none.

#ifndef FARSTEP_JOB_H_
#define FARSTEP_JOB_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "farstep/credentials.h"
#include "farstep/types.h"

namespace farstep {

class Endpoint;
namespace client {
class Batch;
class Device;
}  // namespace client

enum class Resume : uint8_t { kNo, kYes, kIfPresent };

// The job's series of checkpoints. A named job's lies in a folder of that name within `folder`.
struct Checkpoints {
  std::string folder;  // Empty: no series.
  // Steps between saves. Zero: only when Job::Save says so. Once three in a row have failed, the
  // next Commit fails with the cause, and takes no step.
  int64_t every = 0;
  int64_t keep = 2;
};

// For JobOptions::ring_slots: as many as the links to the servers can use.
inline constexpr int kRingSlotsByLink = -1;

struct JobOptions {
  // HOST:PORT each. Only rank 0's are read.
  std::vector<std::string> servers;
  // A named job outlives its trainers. An unnamed one ends with them.
  std::string name;
  // What status and errors call an unnamed job. By default this host and process.
  std::string label;
  // Whether to take over the job of that name, which fences its earlier trainers.
  Resume resume = Resume::kNo;
  // Only rank 0's are read. A resume that finds the job lost restores the newest that is whole.
  Checkpoints checkpoints;
  // Every rank needs its own.
  Credentials credentials;

  LossScale loss_scale;
  // The skipped step that is this many in a row is an error.
  int64_t max_skips = 100;
  // Seconds that any wait may last without progress.
  double timeout = 300;

  // The job's ranks share one norm and one decision. Each opens the job with its own `rank`.
  int rank = 0;
  int ranks = 1;
  // With several ranks: called once by each. Returns, on all of them, the bytes that rank 0 passed.
  std::function<absl::StatusOr<std::string>(const std::string&)> broadcast;

  // Polled by a thread that waits in one of the job's calls. True ends that call.
  std::function<bool()> interrupted;
  // Replaces every transport, for an embedded server.
  std::function<std::shared_ptr<Endpoint>(const std::string& address)> connect;
  // For errors: the trainer in which the server is embedded, such as "rank 0", if it is another.
  std::string server_host;

  // Whether to pin the host's side of each GPU's staging pool, the transports' buffers and an
  // embedded server's slots. If pinning fails there is one warning.
  bool pin_memory = true;
  // The frames, of up to 2 MiB, that can be under way in each direction for each GPU.
  int ring_slots = 8;
  // Replaces CUDA, for tests.
  std::function<absl::StatusOr<std::unique_ptr<client::Device>>(int index)> open_gpu;

  // Each rank has its own. A transport that cannot be had is FAILED_PRECONDITION, with the reason.
  Transport transport = Transport::kAuto;
  Deltas deltas = Deltas::kAuto;

  // The same on every rank. Open and Move refuse a server that is too old for it.
  Gradients gradients = Gradients::kExact;

  // The servers compute a step's weights first, and write its state while the trainer goes on. No
  // result changes. It takes a second slot: 2 more bytes for each 16-bit parameter. Only rank 0's
  // is read. Tensors keep it until they are restored from a checkpoint, so a job that lacks it
  // cannot be taken over with it.
  bool early_weights = false;

  // Steps between the versions that readers get (farstep/reader.h). Zero: only when Job::Publish
  // says so. What Load leaves is published too, as is the first step after Restore. The memory of
  // two versions is admitted with the tensors: 5 bytes for each 16-bit parameter, and as much for
  // an average. Only rank 0's is read.
  int64_t publish_every = 0;

  // With 2, every chunk is on two servers, and the job goes on when one of them fails. Only rank
  // 0's is read. A job keeps its replicas when it is taken over, and gains them if it has none.
  int replicas = 1;
  // Servers that take the place of those that have failed. Only rank 0's are read.
  std::vector<std::string> spares;
  // The seconds of silence after which a job with replicas gives up on a server. It is never more
  // than a quarter of `timeout`.
  double failover = 3;
  // Takes a job over from the servers that answer, although the others might have gone on without
  // these. Set it only once you know that they have not, or are lost for good.
  bool confirm_lone_copy = false;
};

// Says that memory is on a GPU. A transfer touches it only after the work that `stream` held at the
// call. Once the transfer is done, every stream may reuse the memory, and sees what was pulled.
struct Gpu {
  int index = 0;           // As for cudaSetDevice.
  void* stream = nullptr;  // A cudaStream_t of that GPU. Null is its legacy default stream.

  bool operator==(const Gpu&) const = default;
};

// Memory of the trainer's that holds a tensor, or a region of it, densely and in row-major order.
struct Buffer {
  int tensor = 0;
  void* data = nullptr;
  std::optional<Region> region;
  std::optional<Gpu> gpu;  // Absent for host memory.
};

// The arrays that the servers hold. A tensor has the masters, those of its Rule, and any average.
enum class State : uint8_t {
  kMaster,
  kExpAvg,
  kExpAvgSq,
  kMaxExpAvgSq,
  kMomentumBuffer,
  kSum,
  kAverage,  // Until the tensor's first step, it reads as the masters.
};

// A tensor that takes part in a step.
struct Update {
  int tensor = 0;
  int group = 0;     // Its index in StepOptions::groups.
  double scale = 1;  // Multiplies the sum of the gradients that were pushed, such as to average it.
};

struct Parameter {
  int tensor = 0;
  int group = 0;
  void* weight = nullptr;
  const void* gradient = nullptr;
  std::optional<Gpu> gpu;  // Of both.
};

struct StepOptions {
  std::vector<AdamOptions> groups = {{}};
  // Clips the norm of all gradients together, after unscaling and averaging. Zero: no clipping.
  double max_grad_norm = 0;
  // Kept with the step, for Job::resumed_states.
  std::string state;
};

struct StepResult {
  bool skipped = false;
  int culprit = 0;           // If skipped: a tensor whose gradient is not finite.
  double grad_norm = 0;      // Before clipping.
  double loss_scale = 1;     // The scale that the gradients carried.
  std::vector<int> updated;  // The tensors with new weights, on any rank.
};

// Bytes of gradients, weights and deltas since the job was opened. Read and Write do not count.
struct Traffic {
  int64_t pushed = 0;
  int64_t pulled = 0;
};

// What a checkpoint holds beside the tensors' state.
struct Loaded {
  std::vector<std::string> states;  // Each rank's StepOptions::state at the last step.
  std::string saver_state;          // As given to Job::Save.
};

// What a checkpoint holds, apart from the tensors' state.
struct Saved {
  std::vector<TensorSpec> tensors;
  Loaded states;
};

// A transfer under way. Its buffers are borrowed until Wait returns or Done is true, or until the
// job's next Commit, Abort or Close returns. A push or a pull times out only while the trainer
// waits for one, or polls Done. Otherwise it goes on trying. A thread-safe handle.
class Transfer {
 public:
  explicit Transfer(std::shared_ptr<client::Batch> batch) : batch_(std::move(batch)) {}

  absl::Status Wait() const;
  bool Done() const;
  // Returns once it is done. For an onlooker: this does not count as the trainer's wait.
  void Observe() const;

 private:
  std::shared_ptr<client::Batch> batch_;
};

// One optimizer's state, sharded over servers. One thread at a time may call it. Calls that are
// marked "collective" must be made by every rank.
class Job {
 public:
  // Collective.
  static absl::StatusOr<std::unique_ptr<Job>> Open(JobOptions options);
  virtual ~Job() = default;

  // Admits the tensors' memory and returns their ids. Their masters are zero until their weights
  // are given to AdoptEdits. A name that the job already has, with the same spec, gives its
  // id. Collective, but ranks may name different tensors, and a rank with none may be in Commit
  // instead.
  virtual absl::StatusOr<std::vector<int>> Add(const std::vector<TensorSpec>& tensors) = 0;

  // Reserves the staging pool that transfers for this GPU will use, on it and on the host, until
  // Close. It must come before the first of them. A repeat does nothing, and a failure changes
  // nothing.
  virtual absl::Status ReserveGpu(int index) = 0;

  // Pushes the gradients, commits, and returns when the weights are new. Elements of the weights
  // that the trainer has changed, or that the job has not seen yet, first replace their masters.
  virtual absl::StatusOr<StepResult> Step(std::span<const Parameter> parameters,
                                          const StepOptions& options) = 0;

  // Sends the chunks whose checksum differs from that of their last pull. There, each element that
  // is not its rounded master replaces the master. That cannot be undone, so a trainer that dies
  // before the next Commit, Restore or Close, or with one rank Save, loses the job. So with Write.
  virtual Transfer AdoptEdits(std::span<const Buffer> weights) = 0;

  // Sends gradients from the buffers. Those of one tensor are summed in fp32 if `sum` is
  // set, as it must be where another rank pushes the same elements, or if this rank has pushed them
  // before in this step.
  virtual Transfer Push(std::span<const Buffer> gradients, bool sum) = 0;

  // Forgets what has been pushed for these tensors in this step. All ranks that push one must
  // agree.
  virtual absl::Status DropGradients(std::span<const int> tensors) = 0;

  // Collective. Waits for all transfers, decides the step and starts the update, in the order of
  // `updates`. A step with a gradient that is not finite is skipped.
  virtual absl::StatusOr<StepResult> Commit(std::span<const Update> updates,
                                            const StepOptions& options) = 0;

  // Fetches the rounded masters, each chunk as soon as it is updated. With `guard`, weights that
  // the trainer has changed since AdoptEdits or the last pull are an error, and are not
  // overwritten.
  virtual Transfer Pull(std::span<const Buffer> weights, bool guard) = 0;

  // These buffers are fp32. Smaller moments are read exactly, and rounded to nearest when written.
  // Writing part of a block of 256 int8 moments may round the rest of it again.
  virtual Transfer Read(State state, std::span<const Buffer> values) = 0;
  virtual Transfer Write(State state, std::span<const Buffer> values) = 0;
  // Collective. Replaces the counters, and ends a series of writes. A tensor's count stays as it is
  // if every rank gives a negative one, or none.
  virtual absl::Status Restore(const Progress& progress, const std::string& state) = 0;

  // Writes a checkpoint of the last step, and of the edits adopted since, while the job goes on. It
  // is durable once the transfer is done, for which Close waits, and not Commit or Abort. An empty
  // `folder` means the job's series. Rank 0 does the work, and may call this alone; for another
  // rank the transfer only follows rank 0's save of the same `folder`.
  virtual Transfer Save(const std::string& folder, const std::string& state) = 0;
  // The tensors of a checkpoint, or of a series' newest. Collective, with rank 0's `folder`.
  virtual absl::StatusOr<std::vector<TensorSpec>> ListSaved(const std::string& folder) = 0;
  // Replaces the job's state; it must have exactly those tensors, with the same rules. Moments are
  // converted, and an average that was not saved starts as the masters. Pull the weights
  // afterwards. A job that has taken a step is not touched until all the files have been checked.
  // Otherwise a failure may leave it `loading`. Collective, with rank 0's `folder`.
  virtual absl::StatusOr<Loaded> Load(const std::string& folder) = 0;

  // Puts the job on other servers, between two steps, and returns the number of parameters that
  // have changed servers. After a failure the job is whole on one of the two sets. Collective, with
  // rank 0's `servers`. Commit does it too, when an operator has asked.
  virtual absl::StatusOr<int64_t> Move(const std::vector<std::string>& servers) = 0;

  // Cancels all transfers and abandons the step, unless it is decided. With one rank the job goes
  // on at the next call. With several it fails on all of them, with `reason`.
  virtual void Abort(const std::string& reason) = 0;
  // Completes on the servers what an error or Abort left open. Every other call begins with this.
  virtual absl::Status Settle() = 0;

  // Whether there is nothing to settle: any error so far was a refusal, which every rank has heard.
  virtual bool settled() const = 0;

  // Leaves the job, as the destructor does. `remove` frees even a named job, and is collective.
  // A failed save that nobody has waited for is reported here, and then nothing is removed.
  virtual absl::Status Close(bool remove) = 0;

  virtual Progress progress() const = 0;
  // Counts the commits, restores and loads that this rank knows of. Without replicas, a move sets
  // it to 1.
  virtual uint64_t version() const = 0;
  virtual double loss_scale() const = 0;
  virtual Traffic traffic() const = 0;
  // Without those that it has given up on.
  virtual std::vector<std::string> servers() const = 0;
  // All tensors of all ranks, by id.
  virtual std::vector<TensorSpec> tensors() const = 0;
  // If an earlier job was taken over: the StepOptions::state of each of its ranks at its last step.
  virtual const std::vector<std::string>& resumed_states() const = 0;
  // The checkpoint from which that job was restored. Empty if it was alive.
  virtual const std::string& restored_from() const = 0;

  // A subclass, such as a mock, need not implement the rest. The job that Open returns does.

  // As ListSaved, with the trainers' states.
  virtual absl::StatusOr<Saved> Inspect(const std::string& /*folder*/) {
    return absl::UnimplementedError("this subclass of Job has no Inspect");
  }
  // As Load, but the tensors that rank 0 names in `optional` may be in only one of the two. Those
  // in the checkpoint alone are passed over, and those in the job alone keep their state.
  virtual absl::StatusOr<Loaded> LoadPartial(const std::string& /*folder*/,
                                             const std::vector<std::string>& /*optional*/) {
    return absl::UnimplementedError("this subclass of Job has no LoadPartial");
  }
  // Says for whom this rank pushes these tensors, which keys the rounding of JobOptions::gradients.
  // By default that is the rank itself. Ranks that share one sum out among them give one number, so
  // that it does not matter which pushes what. Those that push the same elements must differ.
  virtual absl::Status SetContributor(std::span<const int> /*tensors*/, int /*contributor*/) {
    return absl::UnimplementedError("this subclass of Job has no SetContributor");
  }
  // Says, before the pushes, what the next Commit will probably be given. With early weights the
  // servers can then compute each chunk's weights as its gradient arrives. A wrong guess costs only
  // their time, and none is passed on after a wrong one or after a step that was clipped.
  virtual void ExpectCommit(std::span<const Update> /*updates*/, const StepOptions& /*options*/) {}
  // As Pull, but gives the rounded average of the tensors that have one. Pull the weights again
  // before the next step. Until then AdoptEdits refuses any change, so no master takes the average.
  virtual Transfer PullAverage(std::span<const Buffer> weights, bool guard);
  // Collective. Gives readers the last step's weights, with the edits adopted since. It returns
  // once the servers have begun to copy them. The first call admits the memory, as for
  // publish_every.
  virtual absl::Status Publish() {
    return absl::UnimplementedError("this subclass of Job has no Publish");
  }
};

}  // namespace farstep

#endif  // FARSTEP_JOB_H_
