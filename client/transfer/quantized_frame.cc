#include "client/transfer/quantized_frame.h"

#include <algorithm>
#include <utility>

#include "common/protocol/coding.h"
#include "kernels/cpu/quantize.h"
#include "kernels/random_bits.h"

namespace farstep::client {
namespace {

kernels::QuantizeSpec QuantizeSpecOf(const Slice& slice) {
  const Piece piece = slice.piece();
  kernels::QuantizeSpec spec{.key = slice.rounding_key,
                             .first = static_cast<uint32_t>(piece.offset()),
                             .dtype = DtypeOf(slice.entry->spec),
                             .bits = static_cast<uint8_t>(CodeBits(slice.coding))};
  if (piece.contiguous()) return spec;
  const Region& region = slice.region;
  spec.head = static_cast<uint32_t>(region.run - piece.begin % region.run);
  spec.run = static_cast<uint32_t>(std::min(region.run, kChunkElements));
  spec.gap = static_cast<uint32_t>(region.stride - region.run);
  return spec;
}

}  // namespace

uint64_t RoundingKey(const Slice& slice, int64_t step, int contributor, uint32_t pass) {
  uint64_t key = kernels::KeyOf(slice.entry->spec.name());
  for (const int64_t value : {slice.chunk, step, int64_t{contributor}, int64_t{pass}}) {
    key = kernels::ExtendKey(key, value);
  }
  return key;
}

std::unique_ptr<std::byte[]> QuantizeOnHost(const PlannedFrame& frame) {
  auto payload = std::make_unique_for_overwrite<std::byte[]>(frame.bytes);
  std::byte* to = payload.get();
  for (const Slice& slice : frame.slices) {
    const kernels::QuantizeSpec spec = QuantizeSpecOf(slice);
    const int64_t size = std::ssize(slice.bytes) / SizeOf(spec.dtype);
    kernels::Quantize(spec, slice.bytes.data(), size, to);
    to += kernels::QuantizedBytes(size, spec.bits);
  }
  return payload;
}

StagedPayload QuantizeOnGpu(const PlannedFrame& frame, StagingBuffer& staging) {
  StagingBuffer::Spans spans;
  StagingBuffer::Specs specs;
  for (const Slice& slice : frame.slices) {
    spans.push_back(slice.bytes);
    specs.push_back(QuantizeSpecOf(slice));
  }
  return {frame.fence->pool(), staging, std::move(spans), std::move(specs)};
}

}  // namespace farstep::client
