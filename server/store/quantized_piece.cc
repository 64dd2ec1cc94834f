#include "server/store/quantized_piece.h"

#include <algorithm>
#include <array>
#include <memory>

#include "common/base/status.h"
#include "common/protocol/coding.h"
#include "kernels/cpu/quantize.h"

namespace farstep::server {

absl::StatusOr<int64_t> QuantizedPieceBytes(v1::Field field, const v1::Piece& wire,
                                            const Piece& piece) {
  if (!v1::Coding_IsValid(wire.coding())) {
    return Invalid("there is no coding {}", static_cast<int>(wire.coding()));
  }
  if (field != v1::FIELD_GRADIENT) {
    return Invalid("only gradients can be quantized, and not {}", v1::Field_Name(field));
  }
  return kernels::QuantizedBytes(piece.size, CodeBits(wire.coding()));
}

void AddQuantizedGradient(const v1::Piece& wire, const Piece& piece, uint64_t attempt,
                          PartReader& reader, Chunk& chunk) {
  // The network cuts a payload anywhere, so each strip is first put in one place.
  constexpr int64_t kStrip = 256 * kernels::kGroupElements;
  std::array<std::byte, kernels::QuantizedBytes(kStrip, 8)> strip;
  const int bits = CodeBits(wire.coding());
  const int64_t width = SizeOf(chunk.dtype());
  const auto values = std::make_unique_for_overwrite<std::byte[]>(piece.size * width);
  for (int64_t at = 0; at < piece.size; at += kStrip) {
    const int64_t length = std::min(kStrip, piece.size - at);
    reader.CopyTo(strip.data(), kernels::QuantizedBytes(length, bits));
    kernels::Dequantize(strip.data(), bits, length, chunk.dtype(), &values[at * width]);
  }
  const ByteSpans exact = {{values.get(), static_cast<size_t>(piece.size * width)}};
  PartReader exact_reader(exact);
  chunk.AddGradient(piece, {attempt, wire.generation()}, wire.sum(), exact_reader);
}

}  // namespace farstep::server
