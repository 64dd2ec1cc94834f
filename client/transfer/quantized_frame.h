// The payload of a frame of gradients that are not pushed exactly.

#ifndef FARSTEP_CLIENT_TRANSFER_QUANTIZED_FRAME_H_
#define FARSTEP_CLIENT_TRANSFER_QUANTIZED_FRAME_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "client/device/payload.h"
#include "client/transfer/frame_planner.h"

namespace farstep::client {

// The key of the random bits with which a slice is rounded. `step` is its tensor's own count, and
// `pass` counts this rank's earlier gradients of its chunk in that step. The tensor enters by name,
// because a job that is restored or streamed may give it another id.
uint64_t RoundingKey(const Slice& slice, int64_t step, int contributor, uint32_t pass);

// Quantizes a frame that lies in host memory, and returns its `frame.bytes` bytes.
std::unique_ptr<std::byte[]> QuantizeOnHost(const PlannedFrame& frame);

// For a frame on a GPU, which quantizes it once the bytes are asked for.
StagedPayload QuantizeOnGpu(const PlannedFrame& frame, StagingBuffer& staging);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_QUANTIZED_FRAME_H_
