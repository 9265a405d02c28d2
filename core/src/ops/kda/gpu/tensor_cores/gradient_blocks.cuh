// What a block of the backward pass's last kernel takes, and where it keeps things.
#pragma once

#include "ops/kda/gpu/tensor_cores/streamed_contraction.cuh"

namespace polykern::kda::tensor_cores {

/// Each thread's `Count` groups of 16 words that are seldom used. If not `InShared` memory, they
/// are variables, which the compiler moves to local memory when registers run short.
template <int Count, int Threads, bool InShared>
class Parked {
 public:
  static constexpr int kGroupBytes = Threads * kChunk * sizeof(uint32_t);

  __device__ __forceinline__ explicit Parked(void* shared)
      : shared_(static_cast<uint4*>(shared) + threadIdx.x) {}

  /// Zero unless it is `present`. In shared memory, it joins the thread's next group of copies.
  __device__ __forceinline__ void fetch(int word, const uint32_t* from, bool present) {
    uint32_t* to = &at(word).x + word % 4;
    if constexpr (InShared) {
      start_float_copy(reinterpret_cast<float*>(to), reinterpret_cast<const float*>(from), present);
    } else {
      *to = present ? *from : 0;
    }
  }

  /// From `first` on, in fours.
  template <class Word>
  __device__ __forceinline__ void put(int first, const Word* words, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      uint4 four;
      memcpy(&four, words + i, sizeof four);
      at(first + i) = four;
    }
  }
  template <class Word>
  __device__ __forceinline__ void get(int first, Word* words, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const uint4 four = at(first + i);
      memcpy(words + i, &four, sizeof four);
    }
  }

 private:
  __device__ __forceinline__ uint4& at(int word) {
    return InShared ? shared_[word / 4 * Threads] : own_[word / 4];
  }

  uint4* const shared_;
  uint4 own_[InShared ? 1 : Count * kChunk / 4];
};

/// Calls `body(item of the first value head, its parameter sums)` for this block's share of the
/// stretches and query heads.
template <class Body>
__device__ __forceinline__ void for_each_query_head(const Job& job, int width, const Body& body) {
  for_each_stretch(job, job.round_heads / job.group,
                   [&](const Stretch& stretch, int64_t number, int own) {
                     const int head = job.first_head + own * job.group;
                     float2* sums = job.parameter_sums + (number * job.value_heads + head) * width;
                     if (stretch.tokens > 0) {
                       body(Item(job, stretch, head), sums);
                       __syncthreads();
                     } else if (job.parameter_sums) {
#pragma unroll 1
                       for (int i = threadIdx.x; i < job.group * width; i += blockDim.x)
                         sums[i] = {};
                     }
                   });
}

/// Shared memory holds what lasts throughout, and before that the contraction's stages, whose place
/// `Later` then takes. A Hopper has room for `Parking` groups of `Parked` words too, if `Parks`.
template <class Sums, class Later, class Lasting, int Parking, bool Parks>
struct GradientMemory {
  static constexpr int kResident = Sums::kThreads < 256 ? 2 : 1;
  using Parked = tensor_cores::Parked<Parking, Sums::kThreads, POLYKERN_HOPPER && Parks>;

  POLYKERN_INLINE static int first_bytes(const Job& job) {
    return greater<int>(Sums::bytes(job), sizeof(Later));
  }
  __device__ __forceinline__ static Later& later() { return *dynamic_shared<Later>(); }
  __device__ __forceinline__ static Lasting& lasting(const Job& job) {
    return *reinterpret_cast<Lasting*>(dynamic_shared<char>() + first_bytes(job));
  }
  __device__ __forceinline__ static Parked parked(const Job& job) {
    return Parked(&lasting(job) + 1);
  }

  /// A block has all of an SM's registers for every 128 keys, and strides through the work. What
  /// it leaves of shared memory is L1 for its spills, so it takes only the `groups` that it parks.
  static void launch(const Context& context, void (*kernel)(Job), Job job, int groups = Parking) {
    static_assert(greater(sizeof(ContractionStage<Sums::kTeams * kTile>), sizeof(Later)) +
                      sizeof(Lasting) <=
                  kSharedBytes);
    const size_t rest =
        sizeof(Lasting) + (Parks && runs_hopper_code(context) ? groups * Parked::kGroupBytes : 0);
    const auto bytes = [&] { return first_bytes(job) + rest; };
    job.stages = Sums::kMostStages;
    while (job.stages > 1 && bytes() > most_shared_bytes() / (job.stages > 2 ? kResident : 1))
      --job.stages;
    const int64_t items = job.schedule.most[Schedule::kStretches] * (job.round_heads / job.group);
    const int64_t blocks = lesser<int64_t>(items, multiprocessor_count() * kResident);
    gpu::launch(context, kernel, {blocks, Sums::kThreads, bytes()}, job);
  }
};

}  // namespace polykern::kda::tensor_cores
