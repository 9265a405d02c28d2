// A producer and consumer pipeline of one or two stages, for a block whose last 128 threads produce
// and whose one or two other groups of 128 consume. Both sides number the turns from 0.
//
// NVIDIA cards have named barriers, so each group waits only for what it needs. Elsewhere the
// whole block goes in step.
#pragma once

#include "gpu/arch/vendor.cuh"

namespace polykern::gpu {

class Handover {
 public:
  static constexpr int kGroupThreads = 128;

  __device__ __forceinline__ explicit Handover(int stages) : stages_(stages) {}

  __device__ __forceinline__ int stage(int turn) const { return turn & (stages_ - 1); }

  /// Until the consumers have released what the turn's stage held.
  __device__ __forceinline__ void producer_acquire(int turn) const {
    if (turn < stages_) return;
#if POLYKERN_CUDA
    sync(empty(turn), blockDim.x);
#else
    if (stages_ == 1) __syncthreads();
#endif
  }

  __device__ __forceinline__ void producer_commit(int turn) const {
#if POLYKERN_CUDA
    arrive(full(turn, 0), 2 * kGroupThreads);
    if (blockDim.x > 2 * kGroupThreads) arrive(full(turn, 1), 2 * kGroupThreads);
#else
    __syncthreads();
#endif
  }

  /// After the last turn. It leaves the barriers ready for another run.
  __device__ __forceinline__ void producer_tail(int turns) const {
    for (int turn = turns; turn < turns + stages_; ++turn) producer_acquire(turn);
  }

  __device__ __forceinline__ void consumer_wait(int turn) const {
#if POLYKERN_CUDA
    sync(full(turn, threadIdx.x / kGroupThreads), 2 * kGroupThreads);
#else
    __syncthreads();
#endif
  }

  __device__ __forceinline__ void consumer_release(int turn) const {
#if POLYKERN_CUDA
    arrive(empty(turn), blockDim.x);
#else
    if (stages_ == 1) __syncthreads();
#endif
  }

 private:
#if POLYKERN_CUDA
  __device__ __forceinline__ int empty(int turn) const { return 1 + stage(turn); }
  __device__ __forceinline__ int full(int turn, int group) const {
    return 3 + 2 * group + stage(turn);
  }
  __device__ __forceinline__ static void sync(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  }
  __device__ __forceinline__ static void arrive(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  }
#endif

  const int stages_;
};

}  // namespace polykern::gpu
