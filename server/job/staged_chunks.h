#ifndef FARSTEP_SERVER_JOB_STAGED_CHUNKS_H_
#define FARSTEP_SERVER_JOB_STAGED_CHUNKS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/protocol/replicas.h"
#include "server/store/store.h"

namespace farstep::server {

// Copies of other servers' chunks, which may become this one's with the attempt's commit.
struct StagedChunks {
  struct Pull {
    v1::PullRequest request;
    int64_t bytes = 0;
    std::vector<uint64_t> editions;  // At the source, by piece.
  };
  // Those of one Fetch, in memory of their own.
  struct Batch {
    std::string address;
    std::vector<Pull> pulls;
    Tensors tensors;  // As from AdmitPieces.
  };

  // A call takes a batch from here before it touches the chunks.
  std::vector<Batch> fetched;
  bool catching_up = false;
  // These have the attempt's gradient too, and are not touched again.
  std::map<ChunkId, std::shared_ptr<StoredChunk>> ready;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_STAGED_CHUNKS_H_
