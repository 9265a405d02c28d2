#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "gpu/runtime/launch.cuh"
#include "polykern/error.h"
#include "runtime/device.h"
#include "runtime/text.h"

#if POLYKERN_CUDA
#include "gpu/arch/cuda/tensor_map.cuh"
#endif

namespace polykern::gpu {
namespace {

/// The runtime's own words do not say what a driver or a card that is too old would need.
std::string explain(Status status) {
#if POLYKERN_CUDA
  constexpr int kMajor = CUDART_VERSION / 1000, kMinor = CUDART_VERSION / 10 % 100;
  int driver = 0, device;
  DeviceProperties card;
  if (status == cudaErrorInsufficientDriver) {
    (void)cudaDriverGetVersion(&driver);
    return concat(driver ? "NVIDIA's driver is too old" : "no NVIDIA driver was found",
                  ", and this build for CUDA ", kMajor, " needs version ", kMajor == 12 ? 525 : 580,
                  " or later");
  }
  if ((status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) &&
      cudaGetDevice(&device) == cudaSuccess &&
      cudaGetDeviceProperties(&card, device) == cudaSuccess) {
    const std::string found = concat(+card.name, " is ", architecture_of(card));
    if (card.major < 8) return concat(found, ", and polykern needs sm_80 or later");
    const std::string remedy = concat(found, ", so it needs a build for that architecture");
    if (status == cudaErrorNoKernelImageForDevice) return remedy;
    return concat(remedy, ", or a driver for CUDA ", kMajor, ".", kMinor, " or later");
  }
#endif
  return POLYKERN_GPU_API(GetErrorString)(status);
}

}  // namespace

void throw_on_failure(Status status, const char* doing) {
  if (status == POLYKERN_GPU_API(Success)) return;
  (void)POLYKERN_GPU_API(GetLastError)();
  throw DeviceError(concat("GPU error while ", doing, ": ", explain(status)));
}

namespace {

int current_device() {
  int device;
  throw_on_failure(POLYKERN_GPU_API(GetDevice)(&device), "asking for the current device");
  return device;
}

int attribute(decltype(kSharedBytesAttribute) which) {
  int value;
  throw_on_failure(POLYKERN_GPU_API(DeviceGetAttribute)(&value, which, current_device()),
                   "asking about the device");
  return value;
}

/// POLYKERN_SHARED_KB lets tests run what a card with less shared memory would.
size_t shared_bytes_cap() {
  static const size_t cap = [] {
    const char* setting = std::getenv("POLYKERN_SHARED_KB");
    if (!setting || !*setting) return SIZE_MAX;
    const size_t bytes = size_t(std::max(std::atoi(setting), 0)) << 10;
    if (bytes >= kSharedBytes) return bytes;
    throw ValueError(
        concat("POLYKERN_SHARED_KB must be at least ", kSharedBytes >> 10, ", got ", setting));
  }();
  return cap;
}

#if POLYKERN_CUDA
/// Fails as such a card would.
void check_against_cap(const void* kernel, size_t dynamic_bytes) {
  if (shared_bytes_cap() == SIZE_MAX) return;
  cudaFuncAttributes attributes;
  throw_on_failure(cudaFuncGetAttributes(&attributes, kernel), "asking about a kernel");
  if (const size_t bytes = dynamic_bytes + attributes.sharedSizeBytes; bytes > shared_bytes_cap())
    throw DeviceError(
        concat("a kernel needs ", bytes, " bytes, more than POLYKERN_SHARED_KB allows"));
}
#endif

}  // namespace

DeviceScope::DeviceScope(int device) {
  const int current = current_device();
  if (current == device) return;
  throw_on_failure(POLYKERN_GPU_API(SetDevice)(device), "switching device");
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) (void)POLYKERN_GPU_API(SetDevice)(previous_);
}

int multiprocessor_count() { return attribute(kMultiprocessorsAttribute); }

size_t most_shared_bytes() {
  return std::min<size_t>(attribute(kSharedBytesAttribute), shared_bytes_cap());
}

void fill_bytes(const Context& context, void* memory, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  throw_on_failure(POLYKERN_GPU_API(MemsetAsync)(memory, value, bytes, stream_of(context)),
                   "filling memory");
}

void prepare_launch(const void* kernel, const Grid& grid) {
  if (grid.blocks > INT32_MAX || grid.blocks * grid.threads.x > kMostGridThreads) {
    throw DeviceError(concat("the tensors need ", grid.blocks, " blocks, more than a grid holds"));
  }
  if (grid.shared_bytes <= kDefaultSharedBytes) return;
#if POLYKERN_CUDA
  check_against_cap(kernel, grid.shared_bytes);
#endif
  // All threads share a kernel's limit, so it must never fall below another's pending launch.
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, size_t> limits;
  const std::lock_guard lock(mutex);
  size_t& limit = limits[{current_device(), kernel}];
  const size_t raised = std::max(limit, grid.shared_bytes);
  throw_on_failure(allow_shared_bytes(kernel, raised), "asking for more shared memory");
  limit = raised;
}

#if POLYKERN_CUDA
bool try_early_launch(const Context& context, const void* kernel, const Grid& grid,
                      const void* parameters) {
  // Code built for older cards lacks the wait, even where a newer card runs it.
  if (grid.blocks == 0 || !hopper::runs_on(context.device.device_id)) return false;
  prepare_launch(kernel, grid);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks),  grid.threads, grid.shared_bytes,
                                  stream_of(context), &early,       1};
  throw_on_failure(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(&parameters)),
                   "launching a kernel");
  return true;
}
#else
bool try_early_launch(const Context&, const void*, const Grid&, const void*) { return false; }
#endif

void copy_to_host(const Context& context, void* host, const void* device, size_t bytes) {
  const DeviceScope scope(context.device.device_id);
  POLYKERN_GPU_API(StreamCaptureStatus) capture;
  throw_on_failure(POLYKERN_GPU_API(StreamIsCapturing)(stream_of(context), &capture),
                   "asking about graph capture");
  if (capture != POLYKERN_GPU_API(StreamCaptureStatusNone)) {
    throw DeviceError("POLYKERN_CHECK=1 waits for the GPU, so it can't be captured in a graph");
  }
  throw_on_failure(
      POLYKERN_GPU_API(MemcpyAsync)(host, device, bytes, POLYKERN_GPU_API(MemcpyDeviceToHost),
                                    stream_of(context)),
      "copying indices to the host");
  throw_on_failure(POLYKERN_GPU_API(StreamSynchronize)(stream_of(context)), "waiting for indices");
}

void* map_host_memory(void* host, size_t bytes) {
  // Pinning is no work for a stream, so it is safe while a graph is being captured.
  auto mode = POLYKERN_GPU_API(StreamCaptureModeRelaxed);
  (void)POLYKERN_GPU_API(ThreadExchangeStreamCaptureMode)(&mode);
  const Status status = POLYKERN_GPU_API(HostRegister)(
      host, bytes, POLYKERN_GPU_API(HostRegisterPortable) | POLYKERN_GPU_API(HostRegisterMapped));
  (void)POLYKERN_GPU_API(ThreadExchangeStreamCaptureMode)(&mode);
  throw_on_failure(status, "pinning host memory");
  void* mapped;
  throw_on_failure(POLYKERN_GPU_API(HostGetDevicePointer)(&mapped, host, 0), "mapping host memory");
  return mapped;
}

std::string list_devices(std::vector<GpuInfo>& devices) {
  int count = 0;
  const Status status = POLYKERN_GPU_API(GetDeviceCount)(&count);
  if (status != POLYKERN_GPU_API(Success)) return explain(status);
  for (int device = 0; device < count; ++device) {
    DeviceProperties properties;
    throw_on_failure(POLYKERN_GPU_API(GetDeviceProperties)(&properties, device), "listing devices");
    devices.push_back({properties.name, architecture_of(properties), properties.totalGlobalMem});
  }
  return count ? "" : "none was found";
}

}  // namespace polykern::gpu

void polykern::wait(const Context& context) {
  if (context.device.device_type == kDLCPU) return;
  const gpu::DeviceScope scope(context.device.device_id);
  gpu::throw_on_failure(POLYKERN_GPU_API(StreamSynchronize)(gpu::stream_of(context)),
                        "waiting for the stream");
  raise_gpu_errors();
}
