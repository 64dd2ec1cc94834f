#ifndef FARSTEP_SERVER_JOB_TOPIC_STORE_H_
#define FARSTEP_SERVER_JOB_TOPIC_STORE_H_

#include <algorithm>
#include <deque>
#include <string>

#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::server {

// The latest note of each of a job's latest topics. Not thread-safe.
class TopicStore {
 public:
  absl::Status Post(const std::string& topic, const std::string& note, uint64_t number) {
    if (std::ssize(topic) > kMaxNameBytes || note.size() > kMaxNoteBytes) {
      return Invalid("a topic may have {} bytes, and its note {}", kMaxNameBytes, kMaxNoteBytes);
    }
    if (const auto old = std::ranges::find(notes_, topic, &Note::topic); old != notes_.end()) {
      if (old->number > number) return absl::OkStatus();
      notes_.erase(old);
    }
    if (notes_.size() == kTopics) notes_.pop_front();
    notes_.push_back({topic, note, number});
    return absl::OkStatus();
  }

  std::string Read(const std::string& topic) const {
    const auto found = std::ranges::find(notes_, topic, &Note::topic);
    return found == notes_.end() ? "" : found->text;
  }

 private:
  struct Note {
    std::string topic;
    std::string text;
    uint64_t number;
  };
  static constexpr size_t kTopics = 64;
  static constexpr size_t kMaxNoteBytes = 64 << 10;

  std::deque<Note> notes_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_TOPIC_STORE_H_
