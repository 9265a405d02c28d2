// The runtime's names and the hardware's instructions, for NVIDIA cards.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <string>
#include <type_traits>

/// A type, function or constant of the vendor's runtime API.
#define POLYKERN_GPU_API(name) cuda##name

/// Lets a kernel index its parameters at run time without copying them.
#define POLYKERN_GRID_CONSTANT __grid_constant__
#define POLYKERN_NOINLINE __noinline__

namespace polykern::gpu {

using Stream = cudaStream_t;
using Status = cudaError_t;
using DeviceProperties = cudaDeviceProp;
using Float16 = __half;
using BFloat16 = __nv_bfloat16;

constexpr int kWaveSize = 32;
/// What a block can have on every supported card.
constexpr size_t kSharedBytes = 99 << 10;
constexpr int64_t kMostGridThreads = INT64_MAX;

constexpr auto kMultiprocessorsAttribute = cudaDevAttrMultiProcessorCount;
constexpr auto kSharedBytesAttribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;

inline std::string architecture_of(const DeviceProperties& device) {
  return "sm_" + std::to_string(device.major * 10 + device.minor);
}

/// What a kernel can have without `allow_shared_bytes`.
constexpr size_t kDefaultSharedBytes = 48 << 10;

inline Status allow_shared_bytes(const void* kernel, size_t bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <class Parameters>
Status start_kernel(void (*kernel)(Parameters), dim3 blocks, dim3 threads, size_t shared_bytes,
                    Stream stream, const Parameters& parameters) {
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, arguments,
                          shared_bytes, stream);
}

// For `launch_dependent`.

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Until it has ended, and its writes can be seen.
__device__ __forceinline__ void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Every lane of the wave must call these together.

/// One bit for each lane.
using LaneMask = uint32_t;

__device__ __forceinline__ LaneMask ballot(bool vote) { return __ballot_sync(~0u, vote); }
__device__ __forceinline__ LaneMask lanes_sharing(int value) {
  return __match_any_sync(~0u, value);
}
__device__ __forceinline__ uint32_t wave_max(uint32_t value) {
  return __reduce_max_sync(~0u, value);
}
__device__ __forceinline__ void sync_wave() { __syncwarp(); }

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lane_bits) {
  return __shfl_xor_sync(~0u, value, lane_bits);
}

template <class T>
__device__ __forceinline__ T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

__device__ __forceinline__ int count_lanes(LaneMask lanes) { return __popc(lanes); }
__device__ __forceinline__ int lowest_lane(LaneMask lanes) { return __ffs(lanes) - 1; }

// The same within a team, all of whose lanes must call them together.

__device__ __forceinline__ uint32_t team_ballot(bool vote) { return ballot(vote); }
template <class T>
__device__ __forceinline__ T team_shuffle(T value, int lane) {
  return shuffle(value, lane);
}

__device__ __forceinline__ Float16 float16_of_bits(uint16_t bits) { return __ushort_as_half(bits); }

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(Float16 value) { return __half2float(value); }
__device__ __forceinline__ float to_float(BFloat16 value) { return __bfloat162float(value); }

__device__ __forceinline__ void round_into(float& to, float value) { to = value; }
__device__ __forceinline__ void round_into(Float16& to, float value) {
  to = __float2half_rn(value);
}
__device__ __forceinline__ void round_into(BFloat16& to, float value) {
  to = __float2bfloat16_rn(value);
}

/// Two 16-bit floats in a word, the first in its low half.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    const auto pair = __floats2half2_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  } else {
    const auto pair = __floats2bfloat162_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;

/// `operation` on words as pairs of T.
template <class T, class Operation, class... Words>
__device__ __forceinline__ uint32_t on_pairs(const Operation& operation, Words... words) {
  const PairOf<T> result = operation(reinterpret_cast<const PairOf<T>&>(words)...);
  return reinterpret_cast<const uint32_t&>(result);
}

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>([](auto x, auto y) { return __hsub2(x, y); }, a, b);
}

/// a b + c, rounded once.
template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return on_pairs<T>([](auto x, auto y, auto z) { return __hfma2(x, y, z); }, a, b, c);
}

/// A product of pairs reads these at no cost.
template <class T>
__device__ __forceinline__ uint32_t first_twice(uint32_t pair) {
  return on_pairs<T>([](auto x) { return PairOf<T>(x.x, x.x); }, pair);
}
template <class T>
__device__ __forceinline__ uint32_t second_twice(uint32_t pair) {
  return on_pairs<T>([](auto x) { return PairOf<T>(x.y, x.y); }, pair);
}

/// Byte i of the result is the byte of `low` and then `high` that hexadecimal digit i numbers.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
  return __byte_perm(low, high, places);
}

/// (word & mask) | bits, which the compiler makes two instructions if both are constants.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

/// Never fused with an addition.
__device__ __forceinline__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }

/// Within 2 units in the last place. Subnormal results are 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// PTX promises only 11 bits, but the unit gives about 16, which the softcap's tests rely on.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 1 unit in the last place, for normal x.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Four words that other running blocks write or read. Only each word on its own is atomic.
__device__ __forceinline__ uint4 load_relaxed(const uint4* from) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

__device__ __forceinline__ void store_relaxed(uint4* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w));
}

/// Every loop that waits for another block calls this between tries.
__device__ __forceinline__ void back_off() {}

/// Waits until another block has raised `counter` to `count`, and then sees that block's writes.
__device__ __forceinline__ void wait_for_count(const int* counter, int count) {
  for (int seen = -1; seen < count;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  }
}

__device__ __forceinline__ void raise_count(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// How many neighbouring floats `add_atomically` takes.
#if __CUDA_ARCH__ >= 900
constexpr int kAtomicFloats = 4;
__device__ __forceinline__ void add_atomically(float* to, const float* x) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]),
               "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}
#else
constexpr int kAtomicFloats = 1;
__device__ __forceinline__ void add_atomically(float* to, const float* x) { atomicAdd(to, x[0]); }
#endif

/// Adds to two aligned floats that no other thread writes. Where it can, it does not wait for them.
__device__ __forceinline__ void add_pair(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(to), float2{first, second});
#else
  atomicAdd(to, first), atomicAdd(to + 1, second);
#endif
}

/// The block's `Grid::shared_bytes`.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(1024) uint4 dynamic_shared_words[];
  return reinterpret_cast<T*>(dynamic_shared_words);
}

/// A global address, `count` times `pitch` bytes on. Left to itself, the compiler would turn a
/// constant count into several shifts and additions.
template <class T>
__device__ __forceinline__ T* moved(T* address, int count, int pitch) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(pitch));
  __builtin_assume(__isGlobal(address));
  return address;
}

/// For data that nothing will read while it is still in the cache.
template <class Word>
__device__ __forceinline__ void store_streaming(Word* to, Word value) {
  __stcs(to, value);
}

template <class Word>
__device__ __forceinline__ Word load_streaming(const Word* from) {
  return __ldcs(from);
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// Starts to copy 16 bytes to shared memory, or zeros, reading nothing, if they are not `present`.
__device__ __forceinline__ void start_copy(void* shared, const void* global, bool present = true) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

/// Like `start_copy`, for data that is read once and so should push nothing out of the cache.
__device__ __forceinline__ void start_streaming_copy(void* shared, const void* global,
                                                     bool present = true) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(address),
      "l"(global), "r"(present ? 16 : 0), "l"(policy)
      : "memory");
}

/// Like `start_copy`, for one float.
__device__ __forceinline__ void start_float_copy(float* shared, const float* global, bool present) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(global),
               "r"(present ? 4 : 0)
               : "memory");
}

/// Makes a group of the copies that this thread has started since the last group.
__device__ __forceinline__ void group_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Until all of this thread's groups but the newest `Pending` have arrived.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace polykern::gpu
