#ifndef FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_
#define FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_

#include <cstdint>
#include <vector>

#include "checkpoint/manifest.h"
#include "client/base/catalog.h"
#include "client/transfer/state_copier.h"
#include "farstep/v1/checkpoint.pb.h"

namespace farstep::client {

// Turns one snapshot into a checkpoint. The servers write it if all see the folder, and otherwise
// this process does. Not thread-safe.
class SnapshotWriter {
 public:
  // Gives the chunks of each pair of servers shards of their own, with the tensors in `order`
  // first.
  void AddTensors(const Catalog& catalog, std::vector<uint32_t> order);
  absl::Status Write(const StateCopier& copier, checkpoint::Folder folder);

  // Its owner gives it the job, the progress and the states.
  v1::Manifest manifest;
  // Becomes zero once the snapshot holds no chunk any more.
  uint64_t snapshot = 0;

 private:
  // From the primary's copy, or else from the backup's, which stays frozen until then.
  absl::Status WriteShard(const StateCopier& copier, const checkpoint::Draft& draft, int index,
                          bool shared, const Batch& batch);
  absl::Status WriteCopy(const StateCopier& copier, const checkpoint::Folder& to, int server,
                         const std::string& header, v1::Shard& shard, bool shared,
                         const Batch& batch) const;

  std::vector<Pair> writers_;  // By shard.
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_
