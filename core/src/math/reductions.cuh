// Reductions over the lanes of a wave and the threads of a block, for blocks with one axis.
#pragma once

#include "gpu/wave.cuh"
#include "runtime/portable.h"

namespace polykern::gpu {

/// Over each aligned group of `lanes`, a power of two. Every lane gets the same bits.
template <class T>
__device__ __forceinline__ T wave_sum(T value, int lanes = kWaveSize) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) value += shuffle_xor(value, bit);
  return value;
}

/// The largest value in each aligned group of `lanes` threads, a power of two that may span several
/// waves. Every thread of the block must call it, and only once.
__device__ __forceinline__ uint32_t row_max(uint32_t value, int lanes) {
  if (lanes <= kWaveSize) {
    for (int bit = 1; bit < lanes; bit *= 2) value = greater(value, shuffle_xor(value, bit));
    return value;
  }
  __shared__ uint32_t of_waves[1024 / kWaveSize];
  of_waves[wave_index()] = wave_max(value);
  __syncthreads();
  const int waves = lanes / kWaveSize;
  return wave_max(of_waves[(wave_index() & -waves) + (lane_index() & (waves - 1))]);
}

/// Reduces along the rows of a block of threads. A row is a power of two that a wave can hold, or
/// whole waves. All threads call it together, and those of a row get the same bits.
class RowReducer {
 public:
  template <int Count, class Combine>
  __device__ __forceinline__ void reduce(float (&values)[Count], const Combine& combine) {
    const int lanes = blockDim.x;
#pragma unroll
    for (int bit = kWaveSize / 2; bit > 0; bit /= 2) {
      if (bit >= lanes) continue;
#pragma unroll
      for (float& value : values) value = combine(value, shuffle_xor(value, bit));
    }
    if (lanes <= kWaveSize) return;
    const int waves = lanes / kWaveSize;
    // Two buffers alternate, so that one barrier is enough.
    Slot* slots = buffers()[side_ ^= 1] + threadIdx.y * waves;
    if (lane_index() == 0) memcpy(slots[wave_index()].values, values, sizeof values);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = slots[0].values[i];
#pragma unroll 4
    for (int wave = 1; wave < waves; ++wave) {
      const Slot slot = slots[wave];
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = combine(values[i], slot.values[i]);
    }
  }

  template <int Count>
  __device__ __forceinline__ void sum(float (&values)[Count]) {
    reduce(values, [](float a, float b) { return a + b; });
  }

  /// A block of about 256 threads, or of one row, in which `wanted` threads share each row.
  static dim3 block_for(int64_t wanted, int most) {
    const int lanes = wanted <= kWaveSize
                          ? lanes_for(wanted, kWaveSize)
                          : lesser<int64_t>(ceil_div(wanted, kWaveSize) * kWaveSize, most);
    return dim3(lanes, greater(256 / lanes, 1));
  }

 private:
  struct alignas(16) Slot {
    float values[4];
  };
  using Buffer = Slot[1024 / kWaveSize];

  __device__ __forceinline__ static Buffer* buffers() {
    __shared__ Buffer shared[2];
    return shared;
  }

  int side_ = 0;
};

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

}  // namespace polykern::gpu
