#ifndef FARSTEP_CLIENT_BASE_CATALOG_H_
#define FARSTEP_CLIENT_BASE_CATALOG_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

// The tensors of all of a job's ranks, by id. Entries never move.
class Catalog {
 public:
  // This rank's weights in one chunk, when they were last known to be the rounded masters. Only the
  // frame that has claimed the chunk touches it.
  struct Known {
    std::optional<uint64_t> checksum;
    // If not zero, they were `size` elements from `offset` of this content version of the server's.
    uint64_t content_version = 0;
    int64_t offset = 0;
    int64_t size = 0;
    bool average = false;  // They were pulled as the average, and so are no base for edits.
  };

  struct Entry {
    v1::Tensor spec;
    int64_t elements = 0;
    std::vector<Known> chunks;
    std::unique_ptr<bool[]> claimed;  // By chunk. client/transfer/chunk_locks.h guards them.
    std::optional<int> contributor;   // As given to Job::SetContributor.
  };

  absl::Status Add(const v1::Tensor& spec) {
    FARSTEP_ASSIGN_OR_RETURN(const int64_t elements, CountElements(spec));
    ids_.emplace(spec.name(), size());
    entries_.push_back({spec, elements});
    entries_.back().chunks.resize(ChunkCount(elements));
    entries_.back().claimed = std::make_unique<bool[]>(ChunkCount(elements));
    return absl::OkStatus();
  }

  absl::Status CheckId(int id) const {
    if (id >= 0 && id < size()) return absl::OkStatus();
    return Invalid("there is no tensor {} in a job of {}", id, size());
  }

  std::optional<int> Find(const std::string& name) const {
    const auto found = ids_.find(name);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  v1::TensorList specs() const {
    v1::TensorList list;
    for (const Entry& entry : entries_) *list.add_tensors() = entry.spec;
    return list;
  }

  int size() const { return static_cast<int>(entries_.size()); }
  Entry& operator[](size_t id) { return entries_[id]; }
  const Entry& operator[](size_t id) const { return entries_[id]; }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::deque<Entry> entries_;
  std::unordered_map<std::string, int> ids_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_BASE_CATALOG_H_
