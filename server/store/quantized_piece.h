// The pieces of a push whose Coding is not exact.

#ifndef FARSTEP_SERVER_STORE_QUANTIZED_PIECE_H_
#define FARSTEP_SERVER_STORE_QUANTIZED_PIECE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/store/chunk.h"

namespace farstep::server {

inline bool IsQuantized(const v1::Piece& wire) { return wire.coding() != v1::CODING_EXACT; }

// What the piece takes of the payload. Refuses an unknown coding, and any field but the gradient.
absl::StatusOr<int64_t> QuantizedPieceBytes(v1::Field field, const v1::Piece& wire,
                                            const Piece& piece);

// As Chunk::AddGradient, of the values that the next of the reader's bytes stand for.
void AddQuantizedGradient(const v1::Piece& wire, const Piece& piece, uint64_t attempt,
                          PartReader& reader, Chunk& chunk);

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_QUANTIZED_PIECE_H_
