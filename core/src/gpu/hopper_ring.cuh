// A ring of stages in shared memory that one thread fills and other warps use up. Both sides
// number the fills from 0.
#pragma once

#include "gpu/tile.cuh"
#include "gpu/vendor_hopper.cuh"

namespace polykern::gpu::hopper {

constexpr int kGroupThreads = 128;
constexpr int kPanelRowBytes = 128;

#if POLYKERN_HOPPER
/// This warp's place in the block, in a form that the compiler knows its lanes to share.
__device__ __forceinline__ int uniform_warp() { return shuffle(tile_team(), 0); }
#endif

template <int Stages>
class Ring {
#if POLYKERN_HOPPER
 public:
  /// One thread calls this, before the block syncs.
  __device__ __forceinline__ void prepare(int fillers, int releases) {
    for (int stage = 0; stage < Stages; ++stage) {
      start_barrier(full_[stage], fillers);
      start_barrier(free_[stage], releases);
    }
  }

  __device__ __forceinline__ void wait_for_room(uint32_t fill) {
    wait_for_phase(free_[fill % Stages], fill / Stages % 2 ^ 1);
  }
  /// What the fillers and their copies arrive at.
  __device__ __forceinline__ uint64_t& arrivals(uint32_t fill) { return full_[fill % Stages]; }

  __device__ __forceinline__ void wait_for(uint32_t fill) {
    wait_for_phase(full_[fill % Stages], fill / Stages % 2);
  }
  /// The whole warp calls this.
  __device__ __forceinline__ void release(uint32_t fill) { arrive_as_warp(free_[fill % Stages]); }
  __device__ __forceinline__ void release_in_pair(uint32_t fill) {
    arrive_in_pair(free_[fill % Stages]);
  }
  /// Racecheck needs this from every thread that has read anything but boxes of the stage.
  __device__ __forceinline__ void release_alone(uint32_t fill) { arrive(free_[fill % Stages]); }
#endif

 private:
  uint64_t full_[Stages], free_[Stages];
};

}  // namespace polykern::gpu::hopper
