// Bytes from the network, through the wire's reader and the frame's, into real chunks and out
// again. The first byte says where the network has cut the message. Each message is also tried with
// its pieces quantized.

#include <cmath>
#include <cstdlib>
#include <optional>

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
    v1::Tensor& small = *request.add_tensors() = request.tensors(0);
    small.set_name("small moments");
    small.set_shape(0, 700);
    small.set_moments(v1::MOMENTS_INT8);
    small.set_average(true);
    const Storage storage{memory, nullptr};
    tensors = AdmitTensors(request, {}, {}, 0, 1, storage, workers).value();
    Extend(tensors, AdmitExtensions(tensors, storage, workers.nodes()).value(), workers.nodes());
  }

  Workers workers{1};
  MemoryBudget memory{64 << 20, workers};
  Tensors tensors;
  uint64_t attempt = 0;
};

ByteSpans Cut(std::span<const std::byte> bytes, size_t cut) {
  ByteSpans parts;
  for (size_t at = 0; at < bytes.size(); at += cut) {
    parts.push_back(bytes.subspan(at, std::min(cut, bytes.size() - at)));
  }
  return parts;
}

// The input, over and over, is the scales and codes. Wherever the network cuts them, they must come
// to the same gradient.
void TryQuantized(Store& store, v1::PushRequest request, std::span<const std::byte> input) {
  for (v1::Piece& piece : *request.mutable_pieces()) {
    if (piece.coding() != v1::CODING_EXACT) continue;
    piece.set_coding(input.size() % 2 == 0 ? v1::CODING_INT8 : v1::CODING_INT4);
  }
  absl::StatusOr<Frame> frame = Frame::Resolve(request.field(), request.pieces(), store.tensors);
  if (!frame.ok()) return;
  Require(request.field() == v1::FIELD_GRADIENT);
  std::vector<std::byte> payload(frame->bytes());
  for (size_t i = 0; i < payload.size(); ++i) payload[i] = input[i % input.size()];
  const auto sums_of_squares = [&](const ByteSpans& parts) {
    Require(frame->CheckRoom(++store.attempt).ok() && frame->Write(store.attempt, parts).ok());
    std::vector<std::optional<double>> sums;
    for (const Frame::Entry& entry : frame->entries()) {
      std::optional<double>& sum =
          sums.emplace_back(entry.chunk->data.SumOfSquares({store.attempt}));
      Require(sum.has_value() == (entry.piece.size == entry.chunk->data.size()));
      if (sum && !std::isfinite(*sum)) sum = -1;
    }
    return sums;
  };
  Require(sums_of_squares({payload}) ==
          sums_of_squares(Cut(payload, 1 + static_cast<size_t>(input[0]))));
}

void Try(std::span<const std::byte> input) {
  static Store store;
  const auto message = input.subspan(1);
  const ByteSpans wire = Cut(message, 1 + static_cast<size_t>(input[0]));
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

  TryQuantized(store, request, input);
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
    const bool rounded = request.field() == v1::FIELD_WEIGHT ||
                         std::ranges::any_of(frame->entries(), [](const Frame::Entry& entry) {
                           return entry.tensor->spec.moments() != v1::MOMENTS_FP32;
                         });
    Require(rounded || read == written);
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
