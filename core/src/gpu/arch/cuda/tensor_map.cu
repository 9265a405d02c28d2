#include "gpu/arch/cuda/tensor_map.cuh"

#include <cuda.h>

#include <atomic>
#include <utility>

#include "gpu/arch/sm90/intrinsics.cuh"
#include "gpu/runtime/launch.cuh"
#include "polykern/error.h"
#include "runtime/device.h"
#include "runtime/text.h"

namespace polykern::gpu::hopper {
namespace {

/// Its bound tells the host which code a device has loaded.
__global__ void __launch_bounds__(POLYKERN_HOPPER ? 64 : 32) probe() {}

bool has_hopper_code(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  throw_on_failure(cudaFuncGetAttributes(&attributes, probe), "asking about the GPU's code");
  return attributes.maxThreadsPerBlock == 64;
}

/// Found at run time, so that the library loads without a driver.
auto find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const Status status =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0);
#else
  const Status status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0);
#endif
  throw_on_failure(status, "looking for the driver's tensor maps");
  if (!function) throw DeviceError("the GPU's driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

bool runs_on(int device) {
  enum Answer { unknown, yes, no };
  static std::atomic<Answer> answers[64];
  if (device < 0 || device >= std::ssize(answers)) return has_hopper_code(device);
  if (answers[device] == unknown) answers[device] = has_hopper_code(device) ? yes : no;
  return answers[device] == yes;
}

void bind_context() {
  thread_local bool bound = false;
  if (std::exchange(bound, true)) return;
  int device;
  throw_on_failure(cudaGetDevice(&device), "asking for the current device");
  throw_on_failure(cudaSetDevice(device), "setting the device");
}

TensorMap describe(const MappedTensor& tensor) {
  static const auto encode = find_encoder();
  const uint32_t box[] = {128u / tensor.element_bytes, tensor.box_rows, 1, 1, 1};
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  TensorMap map;
  bind_context();
  const CUresult result = encode(
      reinterpret_cast<CUtensorMap*>(&map),
      tensor.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
      const_cast<void*>(tensor.data), tensor.sizes, tensor.byte_strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(concat("GPU error ", int{result}, " while describing a tensor"));
  }
  return map;
}

}  // namespace polykern::gpu::hopper
