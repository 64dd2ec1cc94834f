// A piece comes dense, although deltas were asked for, if:
//
// - its delta would be no smaller, as is common with fp16 at high rates;
// - the trainer does not hold exactly the previous weights, as after a resume, a load or an edit;
// - its next gradient has taken the slot first, which is the rule with a delayed update;
// - it is fp32, has fewer than 1,024 elements, or is not contiguous in its tensor.

#ifndef FARSTEP_CLIENT_TRANSFER_PULL_RECEIVER_H_
#define FARSTEP_CLIENT_TRANSFER_PULL_RECEIVER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "client/transfer/frame_planner.h"

namespace farstep::client {

// The trainer's side of one pulled frame: what it holds already, and putting the reply in its
// place, dense or as deltas, on the host or a GPU. It borrows the frame, whose fence has passed.
class PullReceiver {
 public:
  // Of the first two, the catalog notes what the buffers hold afterwards.
  enum class Content : uint8_t { kWeights, kAverage, kOther };

  // `guard` is as for Job::Pull.
  PullReceiver(const PlannedFrame& frame, Content content, bool guard,
               std::function<bool()> cancelled);

  // Marks the request's pieces, which are the frame's.
  absl::Status AskForDeltas(v1::PullRequest& request);
  // For Call::deliver. Only the first delivery counts, since a delta must not apply twice.
  absl::Status Deliver(const v1::PullReply& reply, const ByteSpans& payload);

  // Of putting the payload in its place. The call does not return it, since no server is to blame.
  const absl::Status& status() const { return placed_; }
  // Of the payload.
  int64_t bytes() const { return bytes_; }

 private:
  // What has come for one slice.
  struct Arrival {
    bool may_be_delta = false;
    int64_t delta_bytes = 0;  // Zero if it is dense.
    uint64_t content_version = 0;
    std::span<const std::byte> place;  // For a GPU: in its buffer, or where it was delivered.
  };

  absl::Status Read(const v1::PullReply& reply, int64_t payload_bytes);
  absl::Status PlaceOnHost(PartReader& reader);
  // These two set the arrivals' places, and return the dense ones as a buffer takes them. The first
  // leaves those where they were delivered, and gives nothing unless that memory can be pinned.
  std::optional<ByteSpans> PinDense(PartReader reader);
  ByteSpans Stage(PartReader& reader, std::span<std::byte> room, std::optional<ByteSpans> pinned);
  absl::Status PlaceOnGpu(PartReader& reader);
  void Note(size_t index, uint64_t checksum) const;

  const PlannedFrame& frame_;
  const bool weights_;
  const bool average_;
  const bool guard_;
  const std::function<bool()> cancelled_;
  std::vector<Arrival> arrivals_;  // By slice.
  int64_t bytes_ = 0;
  bool delivered_ = false;
  absl::Status placed_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_PULL_RECEIVER_H_
