// Stands in for HIP's header, so that a host compiler builds the portable GPU sources unchanged.
// It has what they use and no more. Device memory is host memory, and a launch runs at once.
#pragma once

#include <math.h>

#include <bit>
#include <cstring>

#include "../instructions.h"
#include "../scheduler.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define amdgpu_flat_work_group_size(...)
// Blocks run one after another.
#define __shared__ static
#define HIP_DYNAMIC_SHARED(Type, name) Type* name = static_cast<Type*>(emulator::dynamic_shared);

using emulator::blockDim, emulator::blockIdx, emulator::dim3, emulator::gridDim,
    emulator::threadIdx;

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline void __syncthreads() { emulator::wait_for_block(); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline int32_t __float_as_int(float x) { return std::bit_cast<int32_t>(x); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __logf logf
inline void sincospif(float x, float* sin, float* cos) {
  sincosf(remainder(x, 2) * M_PI, sin, cos);
}

template <class T>
T atomicAdd(T* to, std::type_identity_t<T> value) {
  const T before = *to;
  *to += value;
  return before;
}

template <class T>
T atomicMax(T* to, std::type_identity_t<T> value) {
  const T before = *to;
  if (value > before) *to = value;
  return before;
}

/// Null, or what went wrong.
using hipError_t = const char*;
inline constexpr hipError_t hipSuccess = nullptr;
using hipStream_t = void*;
enum hipMemcpyKind { hipMemcpyDeviceToHost };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
enum hipStreamCaptureMode { hipStreamCaptureModeRelaxed };
enum { hipHostRegisterPortable = 1, hipHostRegisterMapped = 2 };
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount = 6,
  hipDeviceAttributeMaxSharedMemoryPerBlock = emulator::kSharedBytes
};

struct hipDeviceProp_t {
  const char *name = "emulator", *gcnArchName = POLYKERN_EMULATED_TARGET;
  size_t totalGlobalMem = 0;
};

template <class T>
hipError_t hipAnswer(T* to, std::type_identity_t<T> value) {
  *to = value;
  return hipSuccess;
}

inline const char* hipGetErrorString(hipError_t error) { return error; }
inline hipError_t hipGetLastError() { return emulator::take_failure(); }
inline hipError_t hipGetDevice(int* device) { return hipAnswer(device, 0); }
inline hipError_t hipSetDevice(int device) { return device ? "there is one device" : hipSuccess; }
inline hipError_t hipGetDeviceCount(int* count) { return hipAnswer(count, 1); }
inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* to, int) { return hipAnswer(to, {}); }
inline hipError_t hipDeviceGetAttribute(int* to, hipDeviceAttribute_t which, int) {
  return hipAnswer(to, which);
}
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
inline hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  return hipAnswer(status, hipStreamCaptureStatusNone);
}
inline hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }
inline hipError_t hipHostRegister(void*, size_t, unsigned) { return hipSuccess; }
inline hipError_t hipHostGetDevicePointer(void** to, void* host, unsigned) {
  return hipAnswer(to, host);
}
inline hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t) {
  std::memset(to, value, bytes);
  return hipSuccess;
}
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind,
                                 hipStream_t) {
  std::memcpy(to, from, bytes);
  return hipSuccess;
}

template <class Parameters>
void hipLaunchKernelGGL(void (*kernel)(Parameters), dim3 blocks, dim3 threads, size_t shared_bytes,
                        hipStream_t, const Parameters& parameters) {
  emulator::run_grid([&] { kernel(parameters); }, blocks, threads, shared_bytes);
}
