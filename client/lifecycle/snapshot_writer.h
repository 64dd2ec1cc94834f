#ifndef FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_
#define FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_

#include <cstdint>
#include <vector>

#include "client/base/catalog.h"
#include "client/transfer/state_copier.h"
#include "farstep/v1/checkpoint.pb.h"

namespace farstep::client {

// Turns one snapshot into a checkpoint. The servers write it if all see the folder, and otherwise
// this process does. Not thread-safe.
class SnapshotWriter {
 public:
  // Gives each server's chunks shards of their own, with the tensors in `order` first.
  void AddTensors(const Catalog& catalog, std::vector<uint32_t> order, int servers);
  absl::Status Write(const StateCopier& copier, checkpoint::Folder folder);

  // Its owner gives it the job, the progress and the states.
  v1::Manifest manifest;
  // Becomes zero once the snapshot holds no chunk any more.
  uint64_t snapshot = 0;

 private:
  absl::Status WriteShard(const StateCopier& copier, const checkpoint::Folder& to, int index,
                          bool shared, const Batch& batch);

  std::vector<int> writers_;  // By shard.
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_SNAPSHOT_WRITER_H_
