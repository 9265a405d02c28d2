// cuda/intrinsics.cuh for AMD and Hygon cards. That file says what each name means.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <string>
#include <type_traits>

#define POLYKERN_GPU_API(name) hip##name
#define POLYKERN_GRID_CONSTANT
// HIP 5 defines __noinline__ as nothing.
#define POLYKERN_NOINLINE __attribute__((noinline))

// HIP would read a kernel's count of blocks as one of waves, and leave it too few registers.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

namespace polykern::gpu {

using Stream = hipStream_t;
using Status = hipError_t;
using DeviceProperties = hipDeviceProp_t;
using Float16 = _Float16;
struct BFloat16 {
  uint16_t bits;
};

constexpr int kWaveSize = POLYKERN_WAVE_SIZE;
#if defined(__HIP_DEVICE_COMPILE__)
static_assert(kWaveSize == __AMDGCN_WAVEFRONT_SIZE, "one build serves one wave width");
#endif
constexpr size_t kSharedBytes = 64 << 10;
constexpr int64_t kMostGridThreads = UINT32_MAX;

constexpr auto kMultiprocessorsAttribute = hipDeviceAttributeMultiprocessorCount;
constexpr auto kSharedBytesAttribute = hipDeviceAttributeMaxSharedMemoryPerBlock;

inline std::string architecture_of(const DeviceProperties& device) { return device.gcnArchName; }
constexpr size_t kDefaultSharedBytes = kSharedBytes;
inline Status allow_shared_bytes(const void*, size_t) { return hipSuccess; }

template <class Parameters>
Status start_kernel(void (*kernel)(Parameters), dim3 blocks, dim3 threads, size_t shared_bytes,
                    Stream stream, const Parameters& parameters) {
  (void)hipGetLastError();  // The framework shares this runtime, and may have left one.
  hipLaunchKernelGGL(kernel, blocks, threads, shared_bytes, stream, parameters);
  return hipGetLastError();
}

__device__ __forceinline__ void let_next_kernel_start() {}
__device__ __forceinline__ void wait_for_last_kernel() {}

using LaneMask = std::conditional_t<kWaveSize == 64, uint64_t, uint32_t>;

__device__ __forceinline__ int wave_lane() { return __lane_id(); }
__device__ __forceinline__ LaneMask ballot(bool vote) { return __ballot(vote); }

__device__ __forceinline__ void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class T>
__device__ __forceinline__ T shuffle(T value, int lane) {
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &value, sizeof value);
#pragma unroll
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(lane * 4, word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lane_bits) {
  return shuffle(value, wave_lane() ^ lane_bits);
}

__device__ __forceinline__ int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }
__device__ __forceinline__ int lowest_lane(LaneMask lanes) {
  return lanes ? __builtin_ctzll(lanes) : -1;
}

__device__ __forceinline__ LaneMask lanes_sharing(int value) {
  LaneMask own = 0;
  for (LaneMask left = ballot(true); left;) {
    const bool matches = value == __builtin_amdgcn_readlane(value, lowest_lane(left));
    const LaneMask group = ballot(matches);
    if (matches) own = group;
    left &= ~group;
  }
  return own;
}

__device__ __forceinline__ uint32_t wave_max(uint32_t value) {
#pragma unroll
  for (int bit = 1; bit < kWaveSize; bit *= 2) {
    const uint32_t other = shuffle_xor(value, bit);
    value = other > value ? other : value;
  }
  return value;
}

__device__ __forceinline__ uint32_t team_ballot(bool vote) {
  return ballot(vote) >> (wave_lane() & 32);
}
template <class T>
__device__ __forceinline__ T team_shuffle(T value, int lane) {
  return shuffle(value, (wave_lane() & 32) | (lane & 31));
}

__device__ __forceinline__ Float16 float16_of_bits(uint16_t bits) {
  return __builtin_bit_cast(Float16, bits);
}

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(Float16 value) { return value; }
__device__ __forceinline__ float to_float(BFloat16 value) {
  return __uint_as_float(uint32_t{value.bits} << 16);
}

__device__ __forceinline__ void round_into(float& to, float value) { to = value; }
__device__ __forceinline__ void round_into(Float16& to, float value) { to = Float16(value); }
__device__ __forceinline__ void round_into(BFloat16& to, float value) {
  const uint32_t bits = __float_as_uint(value);
  to.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
struct TwoOf {
  T first, second;
};

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  TwoOf<T> pair;
  round_into(pair.first, first), round_into(pair.second, second);
  return __builtin_bit_cast(uint32_t, pair);
}

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  const auto x = __builtin_bit_cast(TwoOf<T>, a), y = __builtin_bit_cast(TwoOf<T>, b);
  return pack_pair<T>(to_float(x.first) - to_float(y.first),
                      to_float(x.second) - to_float(y.second));
}

template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto x = __builtin_bit_cast(TwoOf<T>, a), y = __builtin_bit_cast(TwoOf<T>, b),
             z = __builtin_bit_cast(TwoOf<T>, c);
  return pack_pair<T>(to_float(x.first) * to_float(y.first) + to_float(z.first),
                      to_float(x.second) * to_float(y.second) + to_float(z.second));
}

__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
  places = (places | places << 8) & 0x00ff00ff;
  return __builtin_amdgcn_perm(high, low, (places | places << 4) & 0x07070707);
}

__device__ __forceinline__ float rounded_product(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

__device__ __forceinline__ float fast_exp2(float x) { return exp2f(x); }
__device__ __forceinline__ float fast_tanh(float x) { return tanhf(x); }
__device__ __forceinline__ float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

__device__ __forceinline__ uint4 load_relaxed(const uint4* from) {
  const auto word = [&](int i) {
    return __atomic_load_n(reinterpret_cast<const uint32_t*>(from) + i, __ATOMIC_RELAXED);
  };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __forceinline__ void store_relaxed(uint4* to, uint4 words) {
  const uint32_t each[] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    __atomic_store_n(reinterpret_cast<uint32_t*>(to) + i, each[i], __ATOMIC_RELAXED);
}

__device__ __forceinline__ void back_off() { __builtin_amdgcn_s_sleep(1); }

__device__ __forceinline__ void wait_for_count(const int* counter, int count) {
  while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) back_off();
}

__device__ __forceinline__ void raise_count(int* counter) {
  __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
}

__device__ __forceinline__ void add_pair(float* to, float first, float second) {
  to[0] += first, to[1] += second;
}

constexpr int kAtomicFloats = 1;
__device__ __forceinline__ void add_atomically(float* to, const float* x) { atomicAdd(to, x[0]); }

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  HIP_DYNAMIC_SHARED(uint4, dynamic_shared_words)
  return reinterpret_cast<T*>(dynamic_shared_words);
}

__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

template <class T>
__device__ __forceinline__ T* moved(T* address, int count, int pitch) {
  return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(address) + int64_t{count} * pitch);
}

template <class Word>
__device__ __forceinline__ void store_streaming(Word* to, Word value) {
  *to = value;
}

template <class Word>
__device__ __forceinline__ Word load_streaming(const Word* from) {
  return *from;
}

__device__ __forceinline__ void prefetch(const void*) {}

// Copies pass through registers, and have arrived when they return.

__device__ __forceinline__ void start_copy(void* shared, const void* global, bool present = true) {
  uint4 piece = {0, 0, 0, 0};
  if (present) piece = *static_cast<const uint4*>(global);
  *static_cast<uint4*>(shared) = piece;
}

__device__ __forceinline__ void start_streaming_copy(void* shared, const void* global,
                                                     bool present = true) {
  start_copy(shared, global, present);
}

__device__ __forceinline__ void start_float_copy(float* shared, const float* global, bool present) {
  *shared = present ? *global : 0;
}

__device__ __forceinline__ void group_copies() {}

template <int Pending>
__device__ __forceinline__ void wait_for_copies() {}

}  // namespace polykern::gpu
