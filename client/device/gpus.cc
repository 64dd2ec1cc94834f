#include "client/device/gpus.h"

#include "common/base/status.h"

namespace farstep::client {
namespace {

constexpr int kMaxRingSlots = 256;

}  // namespace

absl::Status Gpus::Reserve(int index, const std::function<int()>& frames) {
  if (pools_.contains(index)) return absl::OkStatus();
  if (index < 0) return Invalid("a GPU's index must be at least 0, not {}", index);
  const int slots = options_.ring_slots;
  if (slots != kRingSlotsByLink && (slots < 1 || slots > kMaxRingSlots)) {
    return Invalid("ring_slots must be 1 to {} or kRingSlotsByLink, not {}", kMaxRingSlots, slots);
  }
  FARSTEP_ASSIGN_OR_RETURN(auto device,
                           options_.open_gpu ? options_.open_gpu(index) : OpenCudaDevice(index));
  const StagingPool::Size size =
      slots == kRingSlotsByLink ? StagingPool::SizeFor(frames()) : StagingPool::Size{slots, slots};
  FARSTEP_ASSIGN_OR_RETURN(auto pool, StagingPool::Reserve(std::move(device), size, pins_));
  pools_.emplace(index, std::move(pool));
  return absl::OkStatus();
}

void Gpus::Release() {
  pins_.Release();
  pools_.clear();
}

absl::StatusOr<std::shared_ptr<Fence>> Gpus::Admit(const Gpu& gpu, const void* data,
                                                   Fences& fences) {
  const auto found = pools_.find(gpu.index);
  if (found == pools_.end()) {
    return OutOfOrder("its buffer is on cuda:{0}; call ReserveGpu({0}) first", gpu.index);
  }
  StagingPool& pool = *found->second;
  FARSTEP_RETURN_IF_ERROR(pool.device().CheckAddress(data));
  for (const auto& [place, fence] : fences) {
    if (place == gpu) return fence;
  }
  FARSTEP_ASSIGN_OR_RETURN(auto event, pool.device().Record(gpu.stream));
  return fences.emplace_back(gpu, std::make_shared<Fence>(pool, std::move(event))).second;
}

}  // namespace farstep::client
