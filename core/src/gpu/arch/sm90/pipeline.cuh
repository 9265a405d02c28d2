// A pipeline of stages in shared memory, which a producer thread fills and consumer warps use up.
// Both sides number the fills from 0.
#pragma once

#include "gpu/arch/sm90/intrinsics.cuh"
#include "gpu/tile/tile.cuh"

namespace polykern::gpu::hopper {

constexpr int kWarpgroupThreads = 128;
constexpr int kPanelRowBytes = 128;

#if POLYKERN_HOPPER
/// This warp's place in the block, in a form that the compiler knows its lanes to share.
__device__ __forceinline__ int uniform_warp() { return shuffle(tile_team(), 0); }
#endif

template <int Stages>
class Pipeline {
#if POLYKERN_HOPPER
 public:
  /// One thread calls this, before the block syncs.
  __device__ __forceinline__ void prepare(int producers, int releases) {
    for (int stage = 0; stage < Stages; ++stage) {
      mbarrier_init(full_[stage], producers);
      mbarrier_init(empty_[stage], releases);
    }
  }

  __device__ __forceinline__ void producer_acquire(uint32_t fill) {
    mbarrier_wait(empty_[fill % Stages], fill / Stages % 2 ^ 1);
  }
  /// What the producers and their copies arrive at.
  __device__ __forceinline__ uint64_t& full_barrier(uint32_t fill) { return full_[fill % Stages]; }

  __device__ __forceinline__ void consumer_wait(uint32_t fill) {
    mbarrier_wait(full_[fill % Stages], fill / Stages % 2);
  }
  /// The whole warp calls this.
  __device__ __forceinline__ void consumer_release(uint32_t fill) {
    arrive_as_warp(empty_[fill % Stages]);
  }
  __device__ __forceinline__ void consumer_release_in_cluster(uint32_t fill) {
    arrive_in_cluster(empty_[fill % Stages]);
  }
  /// Racecheck needs this from every thread that has read anything but boxes of the stage.
  __device__ __forceinline__ void consumer_release_alone(uint32_t fill) {
    arrive(empty_[fill % Stages]);
  }
#endif

 private:
  uint64_t full_[Stages], empty_[Stages];
};

}  // namespace polykern::gpu::hopper
