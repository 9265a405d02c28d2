// A producer and consumer pipeline of 1, 2 or 4 stages, for a block of groups of 128 threads. The
// first one or two groups consume every turn. The others produce, and two of those take alternate
// turns. Both sides number the turns from 0.
//
// Hopper has mbarriers and other NVIDIA cards named barriers, so each group waits only for what it
// needs. Elsewhere the whole block goes in step, with one producer.
#pragma once

#include "gpu/arch/sm90/intrinsics.cuh"

namespace polykern::gpu {

class Handover {
 public:
  static constexpr int kGroupThreads = 128, kMostStages = 4;

  __device__ __forceinline__ Handover(int stages, int consumers)
      : stages_(stages), consumers_(consumers) {}

  __device__ __forceinline__ int stage(int turn) const { return turn & (stages_ - 1); }

  /// Like `__syncthreads`, for threads that are in different roles' code.
  __device__ __forceinline__ static void sync_block() { sync(0, blockDim.x); }

#if POLYKERN_HOPPER
  /// The whole block calls this first.
  __device__ __forceinline__ void prepare() const {
    if (threadIdx.x == 0) initialise();
    __syncthreads();
  }
  /// One thread calls this between two runs, and between two `sync_block`s.
  __device__ __forceinline__ void reset() const {
    for (int i = 0; i < 2 * kMostStages; ++i) hopper::mbarrier_invalidate(barriers()[i]);
    initialise();
  }
  __device__ __forceinline__ void producer_acquire(int turn) const {
    hopper::mbarrier_wait(barriers()[stage(turn)], !(turn & stages_));
  }
  __device__ __forceinline__ void producer_commit(int turn) const {
    hopper::arrive(barriers()[kMostStages + stage(turn)]);
  }
  __device__ __forceinline__ void consumer_start() const {}
  __device__ __forceinline__ void consumer_wait(int turn) const {
    hopper::mbarrier_wait(barriers()[kMostStages + stage(turn)], !!(turn & stages_));
  }
  __device__ __forceinline__ void consumer_release(int turn) const {
    hopper::arrive(barriers()[stage(turn)]);
  }

 private:
  /// Each stage's empty barrier, and then each one's full barrier.
  __device__ __forceinline__ static uint64_t* barriers() {
    __shared__ uint64_t all[2 * kMostStages];
    return all;
  }
  __device__ __forceinline__ void initialise() const {
    for (int i = 0; i < 2 * kMostStages; ++i)
      hopper::mbarrier_init(barriers()[i], (i < kMostStages ? consumers_ : 1) * kGroupThreads);
  }
#else
  __device__ __forceinline__ void prepare() const {}
  __device__ __forceinline__ void reset() const {}

  /// Until the consumers have released what the turn's stage held. A producer must also acquire
  /// its turns among the `stages` after the last, which leaves the barriers ready for another run.
  __device__ __forceinline__ void producer_acquire(int turn) const {
    if (kNamed || stages_ == 1) sync(empty(turn), releasers());
  }

  __device__ __forceinline__ void producer_commit(int turn) const {
    arrive(full(turn, 0), 2 * kGroupThreads);
    if (kNamed && consumers_ > 1) arrive(full(turn, 1), 2 * kGroupThreads);
  }

  /// Before the first turn, since all the stages are free.
  __device__ __forceinline__ void consumer_start() const {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) consumer_release(stage);
  }

  __device__ __forceinline__ void consumer_wait(int turn) const {
    sync(full(turn, threadIdx.x / kGroupThreads), 2 * kGroupThreads);
  }

  __device__ __forceinline__ void consumer_release(int turn) const {
    if (kNamed || stages_ == 1) arrive(empty(turn), releasers());
  }

 private:
  static constexpr bool kNamed = POLYKERN_CUDA;

  __device__ __forceinline__ int releasers() const { return (consumers_ + 1) * kGroupThreads; }
  __device__ __forceinline__ int empty(int turn) const { return 1 + stage(turn); }
  __device__ __forceinline__ int full(int turn, int group) const {
    return 1 + kMostStages * (1 + group) + stage(turn);
  }
#endif

#if POLYKERN_CUDA
  __device__ __forceinline__ static void sync(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  }
  __device__ __forceinline__ static void arrive(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  }
#else
  __device__ __forceinline__ static void sync(int, int) { __syncthreads(); }
  __device__ __forceinline__ static void arrive(int, int) { __syncthreads(); }
#endif

  const int stages_, consumers_;
};

}  // namespace polykern::gpu
