#include "server/spill/buffer_pool.h"

#include <algorithm>
#include <cstring>
#include <future>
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

}  // namespace

BufferPool::BufferPool(Disk& disk, std::vector<std::byte*> buffers)
    : disk_(disk), spare_(std::move(buffers)) {}

std::byte* BufferPool::TakeBuffer() {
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
  disk_.Read(page->extent.offset(), std::span(page->buffer, page->bytes),
             [page, then = std::move(then)](const absl::Status& status) {
               if (!status.ok()) Fail(*page, status);
               then();
             });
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
    page->held = false;
    --held_;
    for (Claim& claim : std::exchange(page->waiting, {})) {
      if (!Serve(claim, /*take_buffer=*/true, grants)) {
        queues_.emplace_back().push_back(std::move(claim));
      }
    }
    ServeQueues(grants);
    if (held_ == 0) drained_.NotifyAll();
  }
  for (const Claim& claim : grants) claim.granted();
}

absl::Status BufferPool::Finish(const std::shared_ptr<Page>& page, Access access, Work work) {
  const bool spilled = page->spilled;
  const std::span contents(spilled ? page->buffer : page->home, page->bytes);
  // Here and not on the ring's thread, so that the checksum brings the page into the worker's
  // cache.
  if (spilled && page->failure.ok() && access != Access::kReplace) {
    if (!page->checksum) {
      std::memset(contents.data(), 0, contents.size());
    } else if (checkpoint::Checksum(contents) != page->checksum) {
      Fail(*page, disk_.Corrupt(page->extent.offset(), page->bytes));
    }
  }
  absl::Status status = page->failure;
  if (status.ok()) work(contents.data());
  if (!status.ok() || !spilled || access == Access::kRead) {
    Release(page);
    return status;
  }
  page->checksum = checkpoint::Checksum(contents);
  disk_.Write(page->extent.offset(), contents, [this, page](const absl::Status& written) {
    if (!written.ok()) {
      Fail(*page, written);
      LogWarning("{}", MessageOf(page->failure));
    }
    Release(page);
  });
  return status;
}

absl::Status BufferPool::Use(const std::shared_ptr<Page>& page, Access access, Work work) {
  if (!TryHold(*page)) {
    const auto granted = std::make_shared<std::promise<void>>();
    const std::future<void> future = granted->get_future();
    Request({{page, access, [granted] { granted->set_value(); }}});
    future.wait();
  }
  return Finish(page, access, work);
}

void BufferPool::ReadAhead(const std::shared_ptr<Page>& page) {
  if (!page->spilled) return;
  const MutexLock lock(mutex_);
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
