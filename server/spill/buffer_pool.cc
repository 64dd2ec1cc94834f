#include "server/spill/buffer_pool.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "checkpoint/shard.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::server {
namespace {

void Fail(Page& page, const absl::Status& cause) {
  page.failure = At(fmt::format("chunk {} of tensor {}", page.chunk, Quoted(*page.tensor)), cause);
}

// Nobody waits for a write, so its failure is logged too.
void NoteWrite(Page& page, const absl::Status& written) {
  if (written.ok()) return;
  Fail(page, written);
  LogWarning("{}", MessageOf(page.failure));
}

// The indices of claims that have been granted, and not yet taken.
class GrantQueue {
 public:
  void Add(size_t index) {
    const MutexLock lock(mutex_);
    indices_.push_back(index);
    added_.NotifyOne();
  }

  size_t Take() {
    const MutexLock lock(mutex_);
    while (indices_.empty()) added_.Wait(mutex_);
    const size_t index = indices_.front();
    indices_.pop_front();
    return index;
  }

 private:
  Mutex mutex_;
  CondVar added_;
  std::deque<size_t> indices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

BufferPool::BufferPool(Disk& disk, std::vector<std::byte*> buffers)
    : disk_(disk), buffers_(buffers.size()), spare_(std::move(buffers)) {}

void BufferPool::ReplaceBuffers(std::vector<std::byte*> buffers) {
  Grants grants;
  {
    const MutexLock lock(mutex_);
    replacing_ = true;
    while (spare_.size() + ahead_.size() < buffers_) drained_.Wait(mutex_);
    replacing_ = false;
    while (TakeBuffer() != nullptr) {
    }
    buffers_ = buffers.size();
    spare_ = std::move(buffers);
    ServeQueues(grants);
  }
  for (const Claim& claim : grants) claim.granted();
}

std::byte* BufferPool::TakeBuffer() {
  if (replacing_) return nullptr;
  std::byte* buffer = nullptr;
  if (!spare_.empty()) {
    // The last to be used is the likeliest to be in a cache.
    buffer = spare_.back();
    spare_.pop_back();
  } else if (!ahead_.empty()) {
    buffer = ahead_.front().buffer;
    if (const auto page = ahead_.front().page.lock()) page->buffer = nullptr;
    ahead_.erase(ahead_.begin());
  }
  return buffer;
}

void BufferPool::Read(const std::shared_ptr<Page>& page, std::function<void()> then) {
  Disk::Done done = [page, then = std::move(then)](const absl::Status& status) {
    if (!status.ok()) Fail(*page, status);
    then();
  };
  if (page->only_weights) return page->weights.Read(disk_, page->buffer, std::move(done));
  disk_.Read(page->extent.offset(), std::span(page->buffer, page->bytes), std::move(done));
}

bool BufferPool::Serve(Claim& claim, bool take_buffer, Grants& grants) {
  Page& page = *claim.page;
  if (page.held) {
    page.waiting.push_back(std::move(claim));
    return true;
  }
  bool read = false;
  if (page.buffer != nullptr) {
    std::erase_if(ahead_, [&](const Ahead& ahead) { return ahead.buffer == page.buffer; });
  } else if (page.spilled && page.failure.ok() && !(claim.cancelled && *claim.cancelled)) {
    if (take_buffer) page.buffer = TakeBuffer();
    if (page.buffer == nullptr) return false;
    read = page.checksum && claim.access != Access::kReplace;
    page.only_weights = claim.access == Access::kStream && page.weights.current();
    streaming_ |= claim.access == Access::kStream;
  }
  page.held = true;
  ++held_;
  if (read) {
    Read(claim.page, std::move(claim.granted));
  } else {
    grants.push_back(std::move(claim));
  }
  return true;
}

void BufferPool::ServeQueues(Grants& grants) {
  while (!queues_.empty() && Serve(queues_.front().front(), /*take_buffer=*/true, grants)) {
    queues_.front().pop_front();
    if (queues_.front().empty()) {
      queues_.pop_front();
    } else {
      queues_.splice(queues_.end(), queues_, queues_.begin());
    }
  }
}

void BufferPool::Request(std::vector<Claim> claims) {
  Grants grants;
  {
    const MutexLock lock(mutex_);
    // Pages that were read ahead go first, or the others would take their buffers.
    std::deque<Claim> queue;
    for (Claim& claim : claims) {
      streaming_ &= claim.access != Access::kChange;
      if (!Serve(claim, /*take_buffer=*/false, grants)) queue.push_back(std::move(claim));
    }
    if (!queue.empty()) queues_.push_back(std::move(queue));
    ServeQueues(grants);
  }
  for (const Claim& claim : grants) claim.granted();
}

bool BufferPool::TryHold(Page& page) {
  const MutexLock lock(mutex_);
  if (page.held || page.spilled) return false;
  page.held = true;
  ++held_;
  return true;
}

void BufferPool::Release(const std::shared_ptr<Page>& page) {
  Release(page, /*keep_buffer=*/false);
}

void BufferPool::Release(const std::shared_ptr<Page>& page, bool keep_buffer) {
  Grants grants;
  {
    const MutexLock lock(mutex_);
    if (keep_buffer) {
      ahead_.push_back({page, page->buffer});
    } else if (page->buffer != nullptr) {
      spare_.push_back(std::exchange(page->buffer, nullptr));
    }
    page->held = page->only_weights = false;
    --held_;
    for (Claim& claim : std::exchange(page->waiting, {})) {
      if (!Serve(claim, /*take_buffer=*/true, grants)) {
        queues_.emplace_back().push_back(std::move(claim));
      }
    }
    ServeQueues(grants);
    if (held_ == 0 || replacing_) drained_.NotifyAll();
  }
  for (const Claim& claim : grants) claim.granted();
}

std::byte* BufferPool::Checked(Page& page, Access access) {
  if (!page.spilled) return page.home;
  if (!page.failure.ok() || access == Access::kReplace) return page.buffer;
  if (page.only_weights) {
    const absl::StatusOr<std::byte*> weights = page.weights.Check(disk_, page.buffer);
    if (!weights.ok()) Fail(page, weights.status());
    return weights.value_or(nullptr);
  }
  if (!page.checksum) {
    std::memset(page.buffer, 0, page.bytes);
  } else if (checkpoint::Checksum(std::span(page.buffer, page.bytes)) != page.checksum) {
    Fail(page, disk_.Corrupt(page.extent.offset(), page.bytes));
  }
  return page.buffer;
}

void BufferPool::WriteWeights(const std::shared_ptr<Page>& page) {
  if (page->weights.bytes() == 0 || page->weights.current() || !page->failure.ok()) {
    return Release(page);
  }
  page->weights.Write(disk_, page->buffer, [this, page](const absl::Status& written) {
    NoteWrite(*page, written);
    Release(page);
  });
}

absl::Status BufferPool::Finish(const std::shared_ptr<Page>& page, Access access, Work work) {
  const bool spilled = page->spilled;
  // Here and not on the ring's thread, so that the checksum brings the page into the worker's
  // cache.
  std::byte* const contents = Checked(*page, access);
  absl::Status status = page->failure;
  if (status.ok()) work(contents);
  if (!status.ok() || !spilled || access == Access::kRead) {
    Release(page);
    return status;
  }
  if (access == Access::kStream) {
    if (page->checksum) page->weights.Keep(disk_);
    WriteWeights(page);
    return status;
  }
  const std::span state(contents, page->bytes);
  page->checksum = checkpoint::Checksum(state);
  page->weights.Outdate();
  // The weights follow, since they take the place of moments in the buffer.
  disk_.Write(page->extent.offset(), state, [this, page](const absl::Status& written) {
    NoteWrite(*page, written);
    WriteWeights(page);
  });
  return status;
}

void BufferPool::Hold(Claim claim) {
  const auto granted = std::make_shared<GrantQueue>();
  claim.granted = [granted] { granted->Add(0); };
  Request({std::move(claim)});
  granted->Take();
}

absl::Status BufferPool::Use(const std::shared_ptr<Page>& page, Access access, Work work) {
  if (!TryHold(*page)) Hold({page, access});
  return Finish(page, access, work);
}

absl::Status BufferPool::UseEach(std::vector<Claim> claims,
                                 absl::FunctionRef<void(size_t, Contents)> work) {
  const auto granted = std::make_shared<GrantQueue>();
  for (size_t i = 0; i < claims.size(); ++i) claims[i].granted = [granted, i] { granted->Add(i); };
  Request(claims);
  absl::Status status;
  // In the order of the grants, so that no page is held while another is waited for.
  for (size_t left = claims.size(); left > 0; --left) {
    const size_t index = granted->Take();
    const Claim& claim = claims[index];
    status.Update(Finish(claim.page, claim.access, [&](std::byte* bytes) {
      work(index, claim.page->only_weights ? Contents{.weights = bytes} : Contents{.state = bytes});
    }));
  }
  return status;
}

int64_t BufferPool::DropWeights(const std::shared_ptr<Page>& page) {
  static const std::atomic<bool> kWithoutContents = true;
  Hold({.page = page, .cancelled = &kWithoutContents});
  const int64_t bytes = page->weights.bytes();
  page->weights.Drop();
  Release(page);
  return bytes;
}

void BufferPool::ReadAhead(const std::shared_ptr<Page>& page, Access access) {
  if (!page->spilled) return;
  const MutexLock lock(mutex_);
  // Streamed pulls would take the buffer before the update comes, and the page be read again.
  if (access == Access::kChange && (streaming_ || disk_.AnyBorrowed())) return;
  if (replacing_) return;
  if (page->held || page->buffer != nullptr || !page->checksum || !page->failure.ok()) return;
  // It takes no buffer from a living page, which was read for the same reason, and earlier.
  if (spare_.empty() && (ahead_.empty() || !ahead_.front().page.expired())) return;
  page->buffer = TakeBuffer();
  page->held = true;
  ++held_;
  Read(page, [this, page] { Release(page, /*keep_buffer=*/true); });
}

void BufferPool::Drain() {
  {
    const MutexLock lock(mutex_);
    while (held_ > 0) drained_.Wait(mutex_);
  }
  // The ring's thread may still be on its way out of the last release.
  disk_.Read(0, {}).IgnoreError();
}

}  // namespace farstep::server
