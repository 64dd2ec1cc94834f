#ifndef FARSTEP_SERVER_JOB_TOPIC_STORE_H_
#define FARSTEP_SERVER_JOB_TOPIC_STORE_H_

#include <algorithm>
#include <deque>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::server {

// The latest note of each of a job's latest topics. Not thread-safe.
class TopicStore {
 public:
  absl::Status Post(const std::string& topic, const std::string& note) {
    if (std::ssize(topic) > kMaxNameBytes || note.size() > kMaxNoteBytes) {
      return Invalid("a topic may have {} bytes, and its note {}", kMaxNameBytes, kMaxNoteBytes);
    }
    std::erase_if(notes_, [&](const Note& old) { return old.first == topic; });
    if (notes_.size() == kTopics) notes_.pop_front();
    notes_.emplace_back(topic, note);
    return absl::OkStatus();
  }

  std::string Read(const std::string& topic) const {
    const auto found = std::ranges::find(notes_, topic, &Note::first);
    return found == notes_.end() ? "" : found->second;
  }

 private:
  using Note = std::pair<std::string, std::string>;
  static constexpr size_t kTopics = 64;
  static constexpr size_t kMaxNoteBytes = 64 << 10;

  std::deque<Note> notes_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_TOPIC_STORE_H_
