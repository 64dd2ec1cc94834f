// Bytes from the network, through the wire's reader and the frame's, into real chunks and out
// again. The first byte says where the network has cut the message.

#include <cstdlib>

#include "common/protocol/wire.h"
#include "server/store/frame.h"

namespace farstep::server {
namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

struct Store {
  Store() {
    v1::RegisterRequest request;
    for (const int64_t size : {int64_t{7}, int64_t{100}, kChunkElements + 5}) {
      v1::Tensor& tensor = *request.add_tensors();
      tensor.set_name(std::to_string(size));
      tensor.add_shape(size);
      tensor.set_dtype(static_cast<v1::Dtype>(request.tensors_size()));
      tensor.mutable_placement()->Resize(static_cast<int>(ChunkCount(size)), 0);
    }
    const Storage storage{memory, nullptr};
    tensors = AdmitTensors(request, {}, {}, 0, 1, storage, workers).value();
    Extend(tensors, AdmitExtensions(tensors, storage, workers.nodes()).value(), workers.nodes());
  }

  Workers workers{1};
  MemoryBudget memory{64 << 20, workers};
  Tensors tensors;
  uint64_t attempt = 0;
};

void Try(std::span<const std::byte> input) {
  static Store store;
  const size_t cut = 1 + static_cast<size_t>(input[0]);
  const auto message = input.subspan(1);
  ByteSpans wire;
  for (size_t at = 0; at < message.size(); at += cut) {
    wire.push_back(message.subspan(at, std::min(cut, message.size() - at)));
  }
  v1::PushRequest request;
  const absl::StatusOr<ByteSpans> payload = Decode(wire, request);
  if (!payload.ok()) return;
  // Protobuf's own parser is the reference.
  if (v1::PushRequest whole;
      whole.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
    std::string carried(SizeOf(*payload), '\0');
    Require(CopyExactly(*payload, std::as_writable_bytes(std::span(carried))).ok());
    Require(carried == whole.payload() && whole.pieces_size() == request.pieces_size());
  }

  absl::StatusOr<Frame> frame = Frame::Resolve(request.field(), request.pieces(), store.tensors);
  if (!frame.ok() || !frame->CheckRoom(++store.attempt).ok()) return;
  // Of the size that the pieces ask for, which a fuzzer would seldom hit.
  const std::vector<std::byte> written(frame->bytes(), input[0]);
  Require(frame->Write(store.attempt, {written}).ok());
  if (request.field() == v1::FIELD_GRADIENT) return;
  v1::PullReply reply;
  const auto check = [&](const ByteSpans& parts) {
    std::vector<std::byte> read(written.size());
    Require(CopyExactly(parts, read).ok());
    Require(request.field() == v1::FIELD_WEIGHT || read == written);
    return absl::OkStatus();
  };
  Require(frame->Deliver(reply, {.request = request, .reply = reply, .deliver = check}).ok());
}

}  // namespace
}  // namespace farstep::server

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) farstep::server::Try(std::as_bytes(std::span(data, size)));
  return 0;
}
