#include "server/spill/io_uring.h"

#include <liburing.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "common/base/status.h"

namespace farstep::server {

absl::StatusOr<std::unique_ptr<IoUring>> IoUring::Start() {
  Descriptor bell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  auto ring = std::make_unique<io_uring>();
  // One more, for the bell.
  const int error = bell.get() < 0 ? errno : -io_uring_queue_init(kDepth + 1, ring.get(), 0);
  if (error != 0) {
    return OutOfOrder(
        "io_uring is not available: {}; it needs Linux 5.6, the sysctl kernel.io_uring_disabled "
        "at 0, and a system-call filter that allows io_uring_setup and io_uring_enter, which "
        "Docker's default one does not",
        std::generic_category().message(error));
  }
  return std::unique_ptr<IoUring>(new IoUring(std::move(ring), std::move(bell)));
}

IoUring::IoUring(std::unique_ptr<io_uring> ring, Descriptor bell)
    : ring_(std::move(ring)), bell_(std::move(bell)), thread_([this] { Run(); }) {}

IoUring::~IoUring() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    eventfd_write(bell_.get(), 1);
  }
  thread_.join();
  io_uring_queue_exit(ring_.get());
}

void IoUring::Submit(Transfer transfer) {
  const MutexLock lock(mutex_);
  if (submitted_.empty()) eventfd_write(bell_.get(), 1);
  submitted_.push_back(std::move(transfer));
}

void IoUring::Issue(std::unique_ptr<Transfer> transfer) {
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  if (transfer == nullptr) {
    io_uring_prep_poll_add(entry, bell_.get(), POLLIN);
  } else {
    io_uring_prep_rw(transfer->write ? IORING_OP_WRITE : IORING_OP_READ, entry, transfer->file,
                     transfer->bytes.data(), transfer->bytes.size(), transfer->offset);
  }
  io_uring_sqe_set_data(entry, transfer.release());
}

bool IoUring::Complete(std::unique_ptr<Transfer> transfer, int result) {
  if (std::cmp_equal(result, transfer->bytes.size())) {
    transfer->done(absl::OkStatus());
    return true;
  }
  if (result <= 0 && result != -EINTR && result != -EAGAIN) {
    transfer->done(absl::DataLossError(result == 0 ? "the file is cut short"
                                                   : std::generic_category().message(-result)));
    return true;
  }
  if (result > 0) {
    transfer->offset += result;
    transfer->bytes = transfer->bytes.subspan(result);
  }
  Issue(std::move(transfer));
  return false;
}

void IoUring::Run() {
  pthread_setname_np(pthread_self(), "farstep-spill");
  Issue(nullptr);
  bool stopping = false;
  for (size_t under_way = 0; !stopping || under_way > 0;) {
    // It fails only if interrupted or short of memory, and the next round submits what is left.
    io_uring_submit_and_wait(ring_.get(), 1);
    for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(ring_.get(), &entry) == 0;) {
      std::unique_ptr<Transfer> transfer(static_cast<Transfer*>(io_uring_cqe_get_data(entry)));
      const int result = entry->res;
      io_uring_cqe_seen(ring_.get(), entry);
      if (transfer != nullptr) {
        if (Complete(std::move(transfer), result)) --under_way;
        continue;
      }
      const MutexLock lock(mutex_);
      eventfd_t rung = 0;
      eventfd_read(bell_.get(), &rung);
      Issue(nullptr);
      for (Transfer& next : submitted_) Issue(std::make_unique<Transfer>(std::move(next)));
      under_way += submitted_.size();
      submitted_.clear();
      stopping = stopping_;
    }
  }
}

}  // namespace farstep::server
