#ifndef FARSTEP_SERVER_STORE_DELTA_OF_PIECE_H_
#define FARSTEP_SERVER_STORE_DELTA_OF_PIECE_H_

#include "common/protocol/layout.h"
#include "kernels/cpu/delta.h"

namespace farstep::server {

// The blocks of a chunk's delta that the piece touches. Nothing if it has several runs, or if they
// are no smaller than its weights.
inline kernels::Delta DeltaOfPiece(kernels::Delta delta, const Piece& piece) {
  if (!piece.contiguous()) return {};
  const int64_t first = piece.offset() / kernels::kDeltaBlock;
  const int64_t blocks = kernels::DeltaBlocks(piece.offset() + piece.size) - first;
  delta = delta.subspan(kernels::DeltaBytes(delta, first));
  const int64_t bytes = kernels::DeltaBytes(delta, blocks);
  return delta.first(bytes < 2 * piece.size ? bytes : 0);
}

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_DELTA_OF_PIECE_H_
