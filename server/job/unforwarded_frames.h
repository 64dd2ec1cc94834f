#ifndef FARSTEP_SERVER_JOB_UNFORWARDED_FRAMES_H_
#define FARSTEP_SERVER_JOB_UNFORWARDED_FRAMES_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>

#include "common/protocol/replicas.h"

namespace farstep::server {

// The frames that a primary has stored, and that its backups are not known to have. A chunk has at
// most one, so both of its copies get their frames in the same order. Not thread-safe.
class UnforwardedFrames {
 public:
  // Whether a new frame must wait for one of them.
  bool HoldUp(const v1::PushRequest& request, const ServerSet& live) const {
    return !frames_.empty() &&
           std::any_of(request.pieces().begin(), request.pieces().end(), [&](const auto& piece) {
             const auto found = frames_.find(ChunkIdOf(piece));
             return found != frames_.end() && live[found->second.backup];
           });
  }

  // These two are for a request that has a Forward.
  void Add(const v1::PushRequest& request) {
    for (const v1::Piece& piece : request.pieces()) {
      frames_[ChunkIdOf(piece)] = {NameOf(request), request.forward().server(),
                                   request.field() != v1::FIELD_GRADIENT};
    }
  }
  void Remove(const v1::PushRequest& request) {
    for (const v1::Piece& piece : request.pieces()) {
      const auto found = frames_.find(ChunkIdOf(piece));
      if (found != frames_.end() && found->second.name == NameOf(request)) frames_.erase(found);
    }
  }

  // The attempt has been discarded. That drops gradients, but an edit stays.
  void Abandon() {
    for (const auto& [chunk, frame] : frames_) {
      if (frame.changes_state) abandoned_.insert(chunk);
    }
    frames_.clear();
  }
  // The chunks whose copies may differ for that reason.
  const std::set<ChunkId>& abandoned() const { return abandoned_; }

 private:
  using Name = std::tuple<uint64_t, uint32_t, uint64_t>;
  struct Frame {
    Name name;
    uint32_t backup = 0;
    bool changes_state = false;
  };

  static Name NameOf(const v1::PushRequest& request) {
    return {request.stamp().attempt(), request.rank(), request.sequence()};
  }

  std::map<ChunkId, Frame> frames_;
  std::set<ChunkId> abandoned_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_UNFORWARDED_FRAMES_H_
