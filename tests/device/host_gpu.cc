#include "tests/device/host_gpu.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "common/status.h"

namespace farstep::client {
namespace {

constexpr std::byte kUnwritten{0xA5};
constexpr uintptr_t kAlignment = 256;

// No process maps these, and no two GPUs share any.
uintptr_t NewAddressSpace() {
  static std::atomic<uintptr_t> spaces = 0;
  return (uintptr_t{1} << 54) + (++spaces << 40);
}

absl::Status Injected(const std::string& name) { return OutOfOrder("{}: injected failure", name); }

class HostEvent final : public Device::Event {
 public:
  explicit HostEvent(HostStream::Mark mark) : mark_(std::move(mark)) {}
  absl::StatusOr<bool> Reached() override { return mark_->load(); }

 private:
  const HostStream::Mark mark_;
};

class SideStream final : public Device::Stream {
 public:
  SideStream(HostGpu& gpu, std::string name) : gpu_(gpu), name_(std::move(name)) {}

  absl::Status Upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (gpu_.NextCallFails()) return Injected(name_);
    gpu_.Upload(stream_, to, from, bytes);
    return absl::OkStatus();
  }
  absl::Status Download(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (gpu_.NextCallFails()) return Injected(name_);
    gpu_.Download(stream_, to, from, bytes);
    return absl::OkStatus();
  }
  absl::Status Launch(Device::Kernel kernel, kernels::Tile* tiles, int count) override {
    if (gpu_.NextCallFails()) return Injected(name_);
    gpu_.Launch(stream_, kernel, tiles, count);
    return absl::OkStatus();
  }
  absl::Status Synchronize() override {
    stream_.Synchronize();
    return gpu_.NextCallFails() ? Injected(name_) : absl::OkStatus();
  }

 private:
  HostGpu& gpu_;
  const std::string name_;
  HostStream stream_;
};

class HostDevice final : public Device {
 public:
  HostDevice(HostGpu& gpu, std::string name) : gpu_(gpu), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  absl::StatusOr<int64_t> FreeBytes() override { return gpu_.FreeBytes(); }

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    std::byte* address = gpu_.Allocate(bytes);
    if (address == nullptr) return absl::ResourceExhaustedError(name_ + ": out of memory");
    return Memory(address, [&gpu = gpu_](std::byte* memory) { gpu.Free(memory); });
  }

  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) override {
    std::byte* address = gpu_.Pin(bytes);
    if (address == nullptr) return absl::ResourceExhaustedError(name_ + ": out of memory");
    return Memory(address, [&gpu = gpu_, bytes](std::byte* memory) { gpu.Unpin(memory, bytes); });
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    if (gpu_.NextCallFails()) return Injected(name_);
    return std::make_unique<SideStream>(gpu_, name_);
  }

  void MakeCurrent() override {}

  absl::Status CheckAddress(const void* address) override {
    return gpu_.Owns(address) ? absl::OkStatus() : Invalid("its buffer is not on {}", name_);
  }

  absl::StatusOr<std::unique_ptr<Event>> Record(void* stream) override {
    if (gpu_.NextCallFails()) return Injected(name_);
    return std::make_unique<HostEvent>(gpu_.StreamOf(stream).Record());
  }

 private:
  HostGpu& gpu_;
  const std::string name_;
};

}  // namespace

HostStream::Mark HostStream::Record() {
  auto mark = std::make_shared<std::atomic<bool>>(false);
  Add([mark] {
    *mark = true;
    mark->notify_all();
  });
  return mark;
}

std::byte* HostGpu::Allocate(int64_t bytes) {
  ++allocations;
  if (bytes > FreeBytes()) return nullptr;
  const MutexLock lock(mutex_);
  if (next_address_ == 0) next_address_ = NewAddressSpace();
  auto* address = reinterpret_cast<std::byte*>(next_address_);
  next_address_ += (bytes / kAlignment + 2) * kAlignment;
  blocks_[address].assign(bytes, kUnwritten);
  return address;
}

void HostGpu::Free(std::byte* address) {
  const MutexLock lock(mutex_);
  if (blocks_.erase(address) != 1) std::abort();
}

bool HostGpu::Owns(const void* address) {
  const auto* at = static_cast<const std::byte*>(address);
  const MutexLock lock(mutex_);
  const auto next = blocks_.upper_bound(at);
  if (next == blocks_.begin()) return false;
  const auto& [start, block] = *std::prev(next);
  return at - start < std::ssize(block);
}

int64_t HostGpu::FreeBytes() {
  const MutexLock lock(mutex_);
  int64_t free = capacity;
  for (const auto& [address, block] : blocks_) free -= std::ssize(block);
  return free;
}

std::byte* HostGpu::Resolve(const std::byte* address, int64_t bytes) {
  const MutexLock lock(mutex_);
  if (auto next = blocks_.upper_bound(address); next != blocks_.begin()) {
    auto& [start, block] = *std::prev(next);
    if (address - start + bytes <= std::ssize(block)) return block.data() + (address - start);
  }
  std::fputs("an illegal access to device memory\n", stderr);
  std::abort();
}

std::byte* HostGpu::Pin(int64_t bytes) {
  ++allocations;
  if (!can_pin) return nullptr;
  pinned += bytes;
  return new std::byte[bytes];
}

void HostGpu::Unpin(std::byte* address, int64_t bytes) {
  pinned -= bytes;
  delete[] address;
}

void HostGpu::Queue(HostStream& stream, std::function<void()> work) {
  ++unfinished;
  stream.Add([this, work = std::move(work)] {
    std::this_thread::sleep_for(delay.load());
    work();
    --unfinished;
  });
}

void HostGpu::Upload(HostStream& stream, std::byte* to, const std::byte* from, int64_t bytes) {
  ++copies;
  Queue(stream, [=, this] { std::memcpy(Resolve(to, bytes), from, bytes); });
}

void HostGpu::Download(HostStream& stream, std::byte* to, const std::byte* from, int64_t bytes) {
  ++copies;
  downloaded += bytes;
  Queue(stream, [=, this] { std::memcpy(to, Resolve(from, bytes), bytes); });
}

void HostGpu::Launch(HostStream& stream, Device::Kernel kernel, kernels::Tile* tiles, int count) {
  if (count < 1) std::abort();
  ++launches;
  Queue(stream, [=, this] {
    auto* table = reinterpret_cast<kernels::Tile*>(
        Resolve(reinterpret_cast<std::byte*>(tiles), count * sizeof(kernels::Tile)));
    for (int block = count - 1; block >= 0; --block) Run(kernel, table[block]);
  });
}

void HostGpu::Run(Device::Kernel kernel, kernels::Tile& tile) {
  kernels::Tile resolved = tile;
  resolved.tensor = Resolve(tile.tensor, tile.bytes);
  int64_t packed_bytes = tile.bytes;
  if (kernel == Device::Kernel::kPatch) {
    if (!kernels::IsAligned(tile.packed, 4) || !kernels::IsAligned(tile.tensor, 2)) std::abort();
    packed_bytes = reinterpret_cast<kernels::DeltaHeader*>(Resolve(tile.packed, 4))->Bytes();
  }
  resolved.packed = Resolve(tile.packed, packed_bytes);
  for (uint32_t thread = 0; thread < kernels::kTileThreads; ++thread) {
    switch (kernel) {
      case Device::Kernel::kPack:
        kernels::PackShare(resolved, thread);
        break;
      case Device::Kernel::kUnpack:
        kernels::UnpackShare(resolved, thread);
        break;
      case Device::Kernel::kPatch:
        kernels::PatchShare(resolved, thread);
        break;
      case Device::Kernel::kChecksum:
        tile.checksum += kernels::ChecksumShare(resolved, thread);
    }
  }
}

std::unique_ptr<Device> HostGpu::Open(std::string name) {
  return std::make_unique<HostDevice>(*this, std::move(name));
}

}  // namespace farstep::client
