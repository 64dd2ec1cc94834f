// Device, on the CUDA driver API. The runtime API would give each new thread a context on GPU 0,
// and has no way to leave the trainer's current device as it was without making one there.

#include <array>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "client/device/device.h"
#include "client/device/driver.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "kernels/cuda/image.h"

// Makes one call of the driver's with the context current, and gives its status.
#define FARSTEP_CU(context, function, ...) \
  (context).Run(#function, [&](const Driver& driver) { return driver.function(__VA_ARGS__); })

namespace farstep::client {
namespace {

// In the order of Device::Kernel.
constexpr std::array kKernelNames = {"FarstepPack", "FarstepUnpack", "FarstepChecksum",
                                     "FarstepPatch", "FarstepQuantize"};

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// For destructors. The driver may shut down before them when the process exits.
void WarnIfFailed(const absl::Status& status) {
  if (!status.ok() && !absl::IsCancelled(status)) LogWarning("{}", MessageOf(status));
}

// A hold on one GPU's primary context, the one that the CUDA runtime and PyTorch use.
class Context {
 public:
  Context(const Driver& driver, std::string name) : driver_(driver), name_(std::move(name)) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  ~Context() {
    if (module_ != nullptr) WarnIfFailed(FARSTEP_CU(*this, cuModuleUnload, module_));
    if (context_ == nullptr) return;
    WarnIfFailed(Check("cuDevicePrimaryCtxRelease", driver_.cuDevicePrimaryCtxRelease(device_)));
  }

  absl::Status Open(int index) {
    FARSTEP_RETURN_IF_ERROR(Check("cuInit", driver_.cuInit(0)));
    FARSTEP_RETURN_IF_ERROR(Check("cuDeviceGet", driver_.cuDeviceGet(&device_, index)));
    return Check("cuDevicePrimaryCtxRetain", driver_.cuDevicePrimaryCtxRetain(&context_, device_));
  }

  // Looking a kernel up loads it. Left to its first launch, that could wait for a running
  // collective, or run out of memory in the middle of a step.
  absl::Status LoadKernels() {
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*this, cuModuleLoadData, &module_, kernels::CudaImage()));
    for (size_t i = 0; i < kernels_.size(); ++i) {
      FARSTEP_RETURN_IF_ERROR(
          FARSTEP_CU(*this, cuModuleGetFunction, &kernels_[i], module_, kKernelNames[i]));
    }
    return absl::OkStatus();
  }

  // Leaves the thread's current context and capture mode as it was.
  template <typename Function>
  absl::Status Run(const char* what, Function function) const {
    FARSTEP_RETURN_IF_ERROR(Check("cuCtxPushCurrent", driver_.cuCtxPushCurrent(context_)));
    // In the usual mode, a wait or a query here would spoil a graph that the trainer is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    absl::Status status = Check(what, function(driver_));
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    status.Update(Check("cuCtxPopCurrent", driver_.cuCtxPopCurrent(&popped)));
    return status;
  }

  absl::Status MakeCurrent() const {
    return Check("cuCtxSetCurrent", driver_.cuCtxSetCurrent(context_));
  }

  const Driver& driver() const { return driver_; }
  const std::string& name() const { return name_; }
  CUfunction kernel(Device::Kernel kernel) const { return kernels_[static_cast<size_t>(kernel)]; }

 private:
  absl::Status Check(const char* what, CUresult result) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    const char* text = nullptr;
    if (driver_.cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown error";
    auto code = absl::StatusCode::kFailedPrecondition;
    if (result == CUDA_ERROR_OUT_OF_MEMORY) code = absl::StatusCode::kResourceExhausted;
    if (result == CUDA_ERROR_DEINITIALIZED) code = absl::StatusCode::kCancelled;
    return Error(code, "{}: {} failed: {} (CUDA error {})", name_, what, text,
                 static_cast<int>(result));
  }

  const Driver& driver_;
  const std::string name_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  std::array<CUfunction, kKernelNames.size()> kernels_{};
};

class CudaEvent final : public Device::Event {
 public:
  explicit CudaEvent(std::shared_ptr<const Context> context) : context_(std::move(context)) {}
  ~CudaEvent() override {
    if (event_ != nullptr) WarnIfFailed(FARSTEP_CU(*context_, cuEventDestroy, event_));
  }

  absl::Status Create(unsigned flags) {
    return FARSTEP_CU(*context_, cuEventCreate, &event_, flags | CU_EVENT_DISABLE_TIMING);
  }
  absl::Status Record(CUstream stream) {
    return FARSTEP_CU(*context_, cuEventRecord, event_, stream);
  }
  absl::Status Synchronize() { return FARSTEP_CU(*context_, cuEventSynchronize, event_); }

  absl::StatusOr<bool> Reached() override {
    CUresult result = CUDA_SUCCESS;
    FARSTEP_RETURN_IF_ERROR(context_->Run("cuEventQuery", [&](const Driver& driver) {
      result = driver.cuEventQuery(event_);
      return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
    }));
    return result == CUDA_SUCCESS;
  }

 private:
  const std::shared_ptr<const Context> context_;
  CUevent event_ = nullptr;
};

class CudaStream final : public Device::Stream {
 public:
  CudaStream(std::shared_ptr<const Context> context, bool pinned)
      : context_(std::move(context)), pinned_(pinned), end_(context_) {}
  ~CudaStream() override {
    if (stream_ != nullptr) WarnIfFailed(FARSTEP_CU(*context_, cuStreamDestroy, stream_));
  }

  // The kernels are tiny and a transfer waits for them, so they go ahead of the trainer's.
  absl::Status Create() {
    int least = 0;
    int greatest = 0;
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuCtxGetStreamPriorityRange, &least, &greatest));
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuStreamCreateWithPriority, &stream_,
                                       CU_STREAM_NON_BLOCKING, greatest));
    return end_.Create(CU_EVENT_BLOCKING_SYNC);
  }

  absl::Status Upload(std::span<const Device::Copy> copies) override {
    if (std::optional<absl::Status> status = CopyAsBatch(copies)) return *status;
    for (const Device::Copy& copy : copies) {
      FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemcpyHtoDAsync, Address(copy.to), copy.from,
                                         copy.bytes, stream_));
    }
    return absl::OkStatus();
  }

  absl::Status Download(std::span<const Device::Copy> copies) override {
    if (std::optional<absl::Status> status = CopyAsBatch(copies)) return *status;
    for (const Device::Copy& copy : copies) {
      FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemcpyDtoHAsync, copy.to, Address(copy.from),
                                         copy.bytes, stream_));
    }
    return absl::OkStatus();
  }

  absl::Status Launch(Device::Kernel kernel, const kernels::Tile* tiles, int count,
                      uint64_t* sums) override {
    std::array<void*, 2> arguments = {&tiles, &sums};
    return FARSTEP_CU(*context_, cuLaunchKernel, context_->kernel(kernel), count, 1, 1,
                      kernels::kTileThreads, 1, 1, /*sharedMemBytes=*/0, stream_, arguments.data(),
                      /*extra=*/nullptr);
  }

  // Waiting for the stream itself would spin, on cores that an embedded server needs.
  absl::Status Synchronize() override {
    absl::Status status = end_.Record(stream_);
    if (status.ok()) status = end_.Synchronize();
    if (!status.ok()) status.Update(FARSTEP_CU(*context_, cuStreamSynchronize, stream_));
    return status;
  }

 private:
  // Absent, with nothing queued, if they have to be copied one by one.
  std::optional<absl::Status> CopyAsBatch(std::span<const Device::Copy> copies) {
    if (!pinned_ || copies.size() < 2) return std::nullopt;
#if CUDA_VERSION >= 13000
    if (context_->driver().cuMemcpyBatchAsync == nullptr) return std::nullopt;
    std::vector<CUdeviceptr> to;
    std::vector<CUdeviceptr> from;
    std::vector<size_t> bytes;
    for (const Device::Copy& copy : copies) {
      to.push_back(Address(copy.to));
      from.push_back(Address(copy.from));
      bytes.push_back(copy.bytes);
    }
    CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                  .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
    size_t first = 0;
    return FARSTEP_CU(*context_, cuMemcpyBatchAsync, to.data(), from.data(), bytes.data(),
                      copies.size(), &attributes, &first, /*numAttrs=*/1, stream_);
#else
    return std::nullopt;
#endif
  }

  const std::shared_ptr<const Context> context_;
  const bool pinned_;
  CudaEvent end_;
  CUstream stream_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(std::shared_ptr<Context> context, int index)
      : context_(std::move(context)), index_(index) {}

  std::string name() const override { return context_->name(); }

  absl::StatusOr<int64_t> FreeBytes() override {
    size_t free = 0;
    size_t total = 0;
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemGetInfo, &free, &total));
    return static_cast<int64_t>(free);
  }

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    CUdeviceptr address = 0;
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemAlloc, &address, bytes));
    return Memory(reinterpret_cast<std::byte*>(address), [context = context_](std::byte* memory) {
      WarnIfFailed(FARSTEP_CU(*context, cuMemFree, Address(memory)));
    });
  }

  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) override {
    void* address = nullptr;
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemHostAlloc, &address, bytes, /*Flags=*/0));
    return Memory(static_cast<std::byte*>(address), [context = context_](std::byte* memory) {
      WarnIfFailed(FARSTEP_CU(*context, cuMemFreeHost, memory));
    });
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> memory) override {
    FARSTEP_RETURN_IF_ERROR(FARSTEP_CU(*context_, cuMemHostRegister, memory.data(), memory.size(),
                                       CU_MEMHOSTREGISTER_PORTABLE));
    return std::shared_ptr<void>(memory.data(), [context = context_](void* pinned) {
      WarnIfFailed(FARSTEP_CU(*context, cuMemHostUnregister, pinned));
    });
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool pinned) override {
    std::call_once(loading_, [&] { loaded_ = context_->LoadKernels(); });
    FARSTEP_RETURN_IF_ERROR(loaded_);
    auto stream = std::make_unique<CudaStream>(context_, pinned);
    FARSTEP_RETURN_IF_ERROR(stream->Create());
    return stream;
  }

  void MakeCurrent() override { WarnIfFailed(context_->MakeCurrent()); }

  absl::Status CheckAddress(const void* address) override {
    int owner = -1;
    FARSTEP_RETURN_IF_ERROR(context_->Run("cuPointerGetAttribute", [&](const Driver& driver) {
      const CUresult result = driver.cuPointerGetAttribute(
          &owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Address(address));
      if (result != CUDA_ERROR_INVALID_VALUE) return result;
      owner = -1;  // Memory that CUDA does not know.
      return CUDA_SUCCESS;
    }));
    if (owner == index_) return absl::OkStatus();
    return Invalid("its buffer is said to be on {}, but is {}", name(),
                   owner < 0 ? "on no GPU" : fmt::format("on cuda:{}", owner));
  }

  absl::StatusOr<std::unique_ptr<Event>> Record(void* stream) override {
    auto event = std::make_unique<CudaEvent>(context_);
    FARSTEP_RETURN_IF_ERROR(event->Create(CU_EVENT_DEFAULT));
    FARSTEP_RETURN_IF_ERROR(event->Record(static_cast<CUstream>(stream)));
    return event;
  }

 private:
  const std::shared_ptr<Context> context_;
  const int index_;
  // Not at opening, so that a full GPU fails in the staging pool's reservation, which gives the
  // numbers.
  std::once_flag loading_;
  absl::Status loaded_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  const std::string name = GpuName(index, std::getenv("CUDA_VISIBLE_DEVICES"));
  const absl::StatusOr<const Driver*> driver = Driver::Get();
  if (!driver.ok()) return At(name, driver.status());
  auto context = std::make_shared<Context>(**driver, name);
  FARSTEP_RETURN_IF_ERROR(context->Open(index));
  return std::make_unique<CudaDevice>(std::move(context), index);
}

bool BuiltWithCuda() { return true; }

}  // namespace farstep::client
