#include "tests/device/mock_driver.h"

#include <cuda.h>

#include <array>
#include <cstring>
#include <map>
#include <string_view>

// The names of these types and functions, and of their parameters, are cuda.h's.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

using farstep::client::Device;
using farstep::client::HostGpu;
using farstep::client::HostStream;
using farstep::client::kMockGpus;

struct CUctx_st : farstep::client::MockContext {
  farstep::Mutex mutex;
  std::map<void*, size_t> pins ABSL_GUARDED_BY(mutex);
};
struct CUstream_st : HostStream {};
struct CUevent_st {
  CUcontext context;
  HostStream::Mark mark;
};
struct CUfunc_st {
  std::string_view name;
  Device::Kernel kernel;
};
struct CUmod_st {
  std::array<CUfunc_st, 4> functions = {{{"FarstepPack", Device::Kernel::kPack},
                                         {"FarstepUnpack", Device::Kernel::kUnpack},
                                         {"FarstepPatch", Device::Kernel::kPatch},
                                         {"FarstepChecksum", Device::Kernel::kChecksum}}};
};

namespace {

constexpr uint32_t kFatbinMagic = 0xBA55ED50;

auto contexts = std::make_unique<std::array<CUctx_st, kMockGpus>>();
std::atomic<int> pushed = 0;
thread_local CUcontext current = nullptr;

std::byte* Pointer(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

// A call that needs a current context, and may be made to fail.
template <typename Work>
CUresult Call(Work work) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (current->gpu.NextCallFails()) return CUDA_ERROR_UNKNOWN;
  if constexpr (std::is_void_v<decltype(work(current->gpu))>) {
    work(current->gpu);
    return CUDA_SUCCESS;
  } else {
    return work(current->gpu);
  }
}

template <typename Object>
CUresult Create(Object** object, Object* value) {
  std::unique_ptr<Object> owned(value);
  return Call([&](HostGpu&) {
    ++current->objects;
    *object = owned.release();
  });
}

template <typename Object>
CUresult Destroy(Object* object) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  --current->objects;
  delete object;
  return CUDA_SUCCESS;
}

}  // namespace

namespace farstep::client {

void ResetMockDriver() { contexts = std::make_unique<std::array<CUctx_st, kMockGpus>>(); }
MockContext& MockContextOf(int index) { return contexts->at(index); }
int MockContextsPushed() { return pushed; }

}  // namespace farstep::client

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "injected failure";
  if (error == CUDA_ERROR_INVALID_DEVICE) *text = "invalid device ordinal";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kMockGpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts->at(device);
  ++(*context)->holds;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  --contexts->at(device).holds;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (current != nullptr || context->holds < 1) return CUDA_ERROR_INVALID_CONTEXT;
  current = context;
  ++pushed;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context->holds < 1) return CUDA_ERROR_INVALID_CONTEXT;
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = std::exchange(current, nullptr);
  --pushed;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return Call([](HostGpu&) {});
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Call([&](HostGpu& gpu) {
    *free = gpu.FreeBytes();
    *total = gpu.capacity;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Call([&](HostGpu& gpu) {
    *address = reinterpret_cast<CUdeviceptr>(gpu.Allocate(bytes));
    return *address == 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return Call([&](HostGpu& gpu) { gpu.Free(Pointer(address)); });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return Call([&](HostGpu& gpu) {
    *address = gpu.Pin(bytes);
    if (*address == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    const farstep::MutexLock lock(current->mutex);
    current->pins[*address] = bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFreeHost(void* address) {
  return Call([&](HostGpu& gpu) {
    const farstep::MutexLock lock(current->mutex);
    gpu.Unpin(static_cast<std::byte*>(address), current->pins.at(address));
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return Call([&](HostGpu&) {
    for (int index = 0; attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && index < kMockGpus;
         ++index) {
      if (!contexts->at(index).gpu.Owns(Pointer(address))) continue;
      *static_cast<int*>(data) = index;
      return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (std::memcmp(image, &kFatbinMagic, sizeof(kFatbinMagic)) != 0) return CUDA_ERROR_INVALID_IMAGE;
  return Create(module, new CUmod_st);
}

CUresult cuModuleUnload(CUmodule module) { return Destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Call([&](HostGpu&) {
    for (CUfunc_st& candidate : module->functions) {
      if (candidate.name != name) continue;
      *function = &candidate;
      return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  // Any other kind waits for the default stream, which this does not model.
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;
  return Create(stream, new CUstream_st);
}

CUresult cuStreamDestroy(CUstream stream) { return Destroy(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  return Call([&](HostGpu& gpu) { gpu.StreamOf(stream).Synchronize(); });
}

CUresult cuEventCreate(CUevent* event, unsigned) { return Create(event, new CUevent_st{current}); }
CUresult cuEventDestroy(CUevent event) { return Destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (event->context != current) return CUDA_ERROR_INVALID_HANDLE;
  return Call([&](HostGpu& gpu) { event->mark = gpu.StreamOf(stream).Record(); });
}

// As in CUDA, an event that has not been recorded counts as reached.
CUresult cuEventQuery(CUevent event) {
  return Call(
      [&](HostGpu&) { return !event->mark || *event->mark ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuEventSynchronize(CUevent event) {
  return Call([&](HostGpu&) {
    if (event->mark) HostStream::Wait(event->mark);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Call([&](HostGpu& gpu) {
    gpu.Upload(gpu.StreamOf(stream), Pointer(to), static_cast<const std::byte*>(from), bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Call([&](HostGpu& gpu) {
    gpu.Download(gpu.StreamOf(stream), static_cast<std::byte*>(to), Pointer(from), bytes);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void** extra) {
  if (grid_y * grid_z * block_y * block_z != 1 || block_x != farstep::kernels::kTileThreads ||
      extra != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return Call([&](HostGpu& gpu) {
    gpu.Launch(gpu.StreamOf(stream), function->kernel,
               *static_cast<farstep::kernels::Tile**>(arguments[0]), grid_x);
  });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
