#ifndef FARSTEP_SERVER_JOB_READER_TABLE_H_
#define FARSTEP_SERVER_JOB_READER_TABLE_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>

#include "common/protocol/endpoint.h"
#include "common/protocol/limits.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::server {

// Who reads a job, and which versions they have leased. A lease only steers which version is
// replaced next, so forgetting a reader is never wrong. Not thread-safe.
class ReaderTable {
 public:
  // How long a reader may be silent until its leases count no more, and until it is not listed.
  static constexpr std::chrono::seconds kLease{60};
  static constexpr std::chrono::minutes kListed{15};

  void Heard(const v1::ReaderName& name, Clock::time_point now) { Find(name, now); }

  void Lease(const v1::ReaderName& name, const v1::Publication& version, Clock::time_point now) {
    Reader& reader = Find(name, now);
    reader.step = version.step();
    reader.leases[version.id()] = now;
  }
  void Release(uint64_t reader, uint64_t version) {
    if (const auto found = readers_.find(reader); found != readers_.end()) {
      found->second.leases.erase(version);
    }
  }
  void Remove(uint64_t reader) { readers_.erase(reader); }

  bool IsLeased(uint64_t version, Clock::time_point now) const {
    return std::ranges::any_of(readers_, [&](const auto& entry) {
      const auto lease = entry.second.leases.find(version);
      return lease != entry.second.leases.end() && now - lease->second < kLease;
    });
  }
  // Returns how many there were.
  int64_t EndLeases(uint64_t version) {
    size_t ended = 0;
    for (auto& [id, reader] : readers_) ended += reader.leases.erase(version);
    return static_cast<int64_t>(ended);
  }

  void List(Clock::time_point now, v1::JobSummary& summary) const {
    for (const auto& [id, reader] : readers_) {
      if (now - reader.heard > kListed) continue;
      v1::ReaderSummary& listed = *summary.add_readers();
      listed.mutable_name()->set_id(id);
      listed.mutable_name()->set_label(reader.label);
      listed.set_step(reader.step);
      listed.set_reading(!reader.leases.empty() && now - reader.heard < kLease);
      listed.set_silent(std::chrono::duration<double>(now - reader.heard).count());
    }
  }

 private:
  struct Reader {
    std::string label;
    int64_t step = -1;
    Clock::time_point heard;
    std::map<uint64_t, Clock::time_point> leases;  // When each was last used.
  };

  Reader& Find(const v1::ReaderName& name, Clock::time_point now) {
    if (!readers_.contains(name.id()) && std::ssize(readers_) == kMaxReaders) {
      readers_.erase(std::ranges::min_element(
          readers_, {}, [](const auto& entry) { return entry.second.heard; }));
    }
    Reader& reader = readers_[name.id()];
    if (std::ssize(name.label()) <= kMaxNameBytes) reader.label = name.label();
    reader.heard = now;
    return reader;
  }

  std::map<uint64_t, Reader> readers_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_READER_TABLE_H_
