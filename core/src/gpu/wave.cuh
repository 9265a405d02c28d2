// A thread's place in its wave and its grid, for blocks with one axis.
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

/// The least power of two that covers `count`, but at most `most`.
inline int lanes_for(int64_t count, int most) {
  int lanes = 1;
  while (lanes < most && lanes < count) lanes *= 2;
  return lanes;
}

}  // namespace polykern::gpu
