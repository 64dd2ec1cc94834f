#ifndef FARSTEP_CLIENT_TRANSFER_TRANSFER_ENGINE_H_
#define FARSTEP_CLIENT_TRANSFER_TRANSFER_ENGINE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "client/base/catalog.h"
#include "client/cluster/server_group.h"
#include "client/transfer/chunk_locks.h"
#include "client/transfer/commit_forecast.h"
#include "client/transfer/edit_search.h"
#include "client/transfer/frame_planner.h"
#include "client/transfer/offered_weights.h"
#include "client/transfer/pull_receiver.h"

namespace farstep::client {

// One rank's transfers: it queues their frames for each server and keeps the count that a seal
// needs. Not thread-safe.
class TransferEngine {
 public:
  // It borrows the job's `progress`. Its count of traffic starts from `earlier`.
  TransferEngine(ServerGroup& server_group, Catalog& catalog, Gpus& gpus,
                 const v1::Progress& progress, Traffic earlier = {});
  ~TransferEngine() { Cancel(); }

  // A push of weights sends only what has been edited.
  Transfer Push(v1::Field field, std::span<const Buffer> buffers, bool sum);
  Transfer Pull(v1::Field field, std::span<const Buffer> buffers, bool guard);
  // A reader's. `common` has what all frames share. Without `deltas`, nothing is noted of the
  // buffers.
  Transfer PullPublished(const v1::PullRequest& common, std::span<const Buffer> buffers,
                         bool deltas);
  static Transfer Failed(const absl::Status& status);

  // As CoordinatedJob::OfferWeights. Needs the engine flushed.
  void OfferWeights(std::span<const Buffer> weights);
  void WithdrawOffer();

  // Whether this attempt has a gradient that has not been dropped.
  bool HasPushed() const;
  void DropGradient(int tensor);
  void ListGenerations(google::protobuf::Map<uint32_t, uint32_t>& generations) const;

  // Waits for every transfer. Fails if any push of this attempt did, whoever has been told.
  absl::Status Flush();
  absl::Status FlushPushes();
  // Whether every push so far has been delivered. Does not wait.
  bool Delivered() const;
  void Cancel();

  // These two need the engine flushed or cancelled.
  uint64_t FramesTo(int server) const { return sequences_[server]; }
  void NextAttempt();

  CommitForecast& forecast() { return forecast_; }
  Traffic traffic() const { return {pushed_, pulled_}; }

 private:
  // What this attempt has pushed of one tensor's gradient.
  struct Pushed {
    uint32_t generation = 0;
    std::vector<uint32_t> chunks;  // How often each has been pushed.
  };

  struct Receiving {
    PullReceiver::Content content;
    bool guard = false;
    bool deltas = false;
  };

  using Work = std::function<absl::Status(PlannedFrame&, const v1::Stamp&, const Batch&)>;
  std::shared_ptr<Batch> Queue(std::vector<PlannedFrame> frames, LanePool& pool, const Work& work);
  void MarkGradients(std::vector<PlannedFrame>& frames, bool sum);

  // These run on the lanes, once the frame's fence has passed. `staging` is null for host memory.
  absl::Status Send(v1::Field field, const PlannedFrame& frame, StagingBuffer* staging,
                    const v1::Stamp& stamp, const Batch& batch);
  // Gives the request its sequences, and sends it to the pair's primary or else to its backup.
  absl::Status SendToPair(Pair servers, v1::PushRequest& request, const Call& call,
                          const Batch& batch);
  // Sets the call's deadline, and starts over after a timeout that nobody is waiting to hear of.
  absl::Status Invoke(ServerClient& client, Call call, const Batch& batch) const;
  absl::Status SendEdits(PlannedFrame& frame, EditSearch& search, const v1::Stamp& stamp,
                         const Batch& batch);
  absl::Status Receive(v1::PullRequest& request, const PlannedFrame& frame,
                       const Receiving& receiving, const Batch& batch);
  Receiving ReceivingOf(v1::Field field, bool guard, Pair servers) const;
  // The primary, unless that has been given up on.
  int FirstOf(Pair servers) const;
  void Address(v1::Stamp& stamp, int server) const;

  ServerGroup& server_group_;
  Catalog& catalog_;
  Gpus& gpus_;
  const v1::Progress& progress_;
  ChunkLocks chunk_locks_;
  const std::shared_ptr<Batch::Waiters> waiters_ = std::make_shared<Batch::Waiters>(0);
  std::vector<std::atomic<uint64_t>> sequences_;  // By server.
  std::unordered_map<int, Pushed> gradients_;
  CommitForecast forecast_;
  std::deque<std::shared_ptr<Batch>> pushes_;
  std::deque<std::shared_ptr<Batch>> pulls_;
  std::shared_ptr<OfferedWeights> offer_;
  bool offer_pulled_ = false;  // The one pull that may count on it has been queued.
  std::atomic<int64_t> pushed_ = 0;
  std::atomic<int64_t> pulled_ = 0;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_TRANSFER_ENGINE_H_
