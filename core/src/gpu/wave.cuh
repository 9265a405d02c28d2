// Sums over the lanes of a wave and the threads of a block, for blocks with one axis.
#pragma once

#include "gpu/arch/vendor.cuh"

namespace polykern::gpu {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWaveSize; }
__device__ __forceinline__ int wave_index() { return threadIdx.x / kWaveSize; }
__device__ __forceinline__ LaneMask lower_lanes() { return (LaneMask{1} << lane_index()) - 1; }

/// Among a grid's threads.
__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// Over each aligned group of `lanes`, a power of two. Every lane gets the same bits.
template <class T>
__device__ __forceinline__ T wave_sum(T value, int lanes = kWaveSize) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) value += shuffle_xor(value, bit);
  return value;
}

/// Sums 16 or 32 values over 32 lanes, at one shuffle a value. Lane i ends with the sum of value
/// i % Count.
template <int Count = 32>
class SumsByLane {
 public:
  /// Takes the values in order. `index` must be a constant once loops are unrolled.
  __device__ __forceinline__ void push(int index, float value) {
    bool placed = false;
#pragma unroll
    for (int level = 0; level <= kLevels; ++level) {
      if (placed) continue;
      if (index >> level & 1) {
        const bool upper = threadIdx.x >> level & 1;
        const float kept = upper ? value : pending_[level], given = upper ? pending_[level] : value;
        value = kept + shuffle_xor(given, 1 << level);
      } else {
        pending_[level] = value;
        placed = true;
      }
    }
  }

  __device__ __forceinline__ float sum() const {
    return Count == 32 ? pending_[kLevels] : pending_[kLevels] + shuffle_xor(pending_[kLevels], 16);
  }

 private:
  static constexpr int kLevels = Count == 32 ? 5 : 4;
  float pending_[kLevels + 1];
};

/// The sum of `value` over the block's lower threads. Every thread must call it.
__device__ inline int sum_before(int value) {
  __shared__ int wave_totals[1024 / kWaveSize];
  int before = 0;
  for (int bit = 1; bit < kWaveSize; bit *= 2) {
    const int other = shuffle_xor(value, bit);
    if (lane_index() & bit) before += other;
    value += other;
  }
  if (lane_index() == 0) wave_totals[wave_index()] = value;
  __syncthreads();
  before += wave_sum(lane_index() < wave_index() ? wave_totals[lane_index()] : 0);
  __syncthreads();
  return before;
}

/// The least power of two that covers `count`, but at most `most`.
inline int lanes_for(int64_t count, int most) {
  int lanes = 1;
  while (lanes < most && lanes < count) lanes *= 2;
  return lanes;
}

}  // namespace polykern::gpu
