#ifndef FARSTEP_SERVER_STORE_FRAME_H_
#define FARSTEP_SERVER_STORE_FRAME_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/endpoint.h"
#include "server/store/store.h"

namespace farstep::server {

// The pieces of one push or pull, checked and found in the store. It borrows the request.
class Frame {
 public:
  using WirePieces = google::protobuf::RepeatedPtrField<v1::Piece>;

  struct Entry {
    std::shared_ptr<StoredTensor> tensor;
    StoredChunk* chunk;
    Piece piece;
    const v1::Piece* wire;
    v1::Field field;  // The frame's, or what stands in for it.
  };

  static absl::StatusOr<Frame> Resolve(v1::Field field, const WirePieces& pieces,
                                       const Tensors& tensors);

  // Has a pull read the masters, or the weights, where there is no average or it has not started.
  void ReplaceMissingAverages(const v1::Progress& progress);

  const std::vector<Entry>& entries() const { return entries_; }
  int64_t bytes() const { return bytes_; }

  // The tensors that this frame would sum into and that have no memory for it yet.
  Tensors NeedExtensions() const;
  // Whether it has only exact gradients of whole chunks, and none is to be summed.
  bool HasWholeGradients() const;
  // Needs the chunks idle.
  absl::Status CheckRoom(uint64_t attempt) const;

  // The entries for which a push, or a pull, must wait until their state has been written. Needs
  // the job's mutex, and chunks that are neither being written nor being updated by a worker.
  std::vector<const Entry*> AwaitingState(bool push) const;

  // Marks the chunks of a pull, which are readable, and clears the marks. Both need the job's
  // mutex.
  void BeginPull();
  void EndPull() const;

  // These need the chunks marked as being written, or pulled. DATA_LOSS is a page's failure.
  absl::Status Write(uint64_t attempt, const ByteSpans& payload);
  // As Write, for whole gradients, which the GPU copies into the slots if it can. After a failure
  // of the GPU's, a chunk may have lost what its slot held.
  absl::Status Fill(uint64_t attempt, GpuPayload& payload);
  absl::Status Deliver(v1::PullReply& reply, const Call& call) const;

  // Whether Write has changed the state of one of the job's first `tensors`.
  bool ChangedAnyOf(uint32_t tensors) const { return first_changed_ < tensors; }

 private:
  // Whether a pull of the entry needs more than the slot, and so a page if the chunk has one.
  bool NeedsState(const Entry& entry) const;
  bool NeedsPage(const Entry& entry) const;
  // Computes or gathers the entry's bytes. Its state is in place, if it needs that.
  void Read(size_t index, std::byte* to) const;
  // By entry: the bytes of those that need a page, and otherwise null.
  absl::StatusOr<std::vector<std::unique_ptr<std::byte[]>>> ReadPaged() const;

  v1::Field field_ = v1::FIELD_UNSPECIFIED;
  std::vector<Entry> entries_;
  std::vector<bool> refills_;  // By entry: the pull puts the weights back in the slot.
  int64_t bytes_ = 0;
  uint32_t first_changed_ = UINT32_MAX;  // The lowest number of such a tensor.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_FRAME_H_
