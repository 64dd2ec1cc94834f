#ifndef FARSTEP_CLIENT_DEVICE_PAYLOAD_H_
#define FARSTEP_CLIENT_DEVICE_PAYLOAD_H_

#include <cstdint>
#include <span>
#include <vector>

#include "client/device/staging_pool.h"
#include "common/base/gpu_payload.h"

namespace farstep::client {

// A frame's spans on a GPU, which leave it through one of its staging pool's buffers.
class StagedPayload final : public GpuPayload {
 public:
  // Borrows the staging pool and the buffer. The spans and specs are as for StagingBuffer::Fetch.
  StagedPayload(StagingPool& pool, StagingBuffer& staging, StagingBuffer::Spans spans,
                StagingBuffer::Specs specs = {});

  int64_t size() const override { return size_; }
  absl::StatusOr<bool> CopyTo(const std::vector<std::span<std::byte>>& places) override;
  absl::StatusOr<std::span<const std::byte>> Stage() override;
  absl::StatusOr<std::span<const std::byte>> Gather() override;
  void EnterGpu() override { pool_.device().MakeCurrent(); }

  // The GPU's first failure.
  const absl::Status& status() const { return status_; }

 private:
  StagingPool& pool_;
  StagingBuffer& staging_;
  const StagingBuffer::Spans spans_;
  const StagingBuffer::Specs specs_;
  int64_t size_ = 0;
  bool staged_ = false;
  absl::Status status_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_PAYLOAD_H_
