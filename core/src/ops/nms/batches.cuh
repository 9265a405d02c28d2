// Hands a block the greatest of any number of keys, a sorted batch at a time, in fixed memory.
//
// If the remaining keys don't fit a batch, histograms of their leading bits find a lower bound that
// lets through enough of them and no more than fit. Keys are distinct, so there always is one.
#pragma once

#include "gpu/elements.cuh"
#include "math/reductions.cuh"

namespace polykern::nms {

constexpr int kThreads = 256;
constexpr int kBatchSize = 512;

/// Greater for a higher score, and then for a lower number.
using Key = uint64_t;

__device__ inline Key key_of(uint32_t score_key, uint32_t number) {
  return Key{score_key} << 32 | ~number;
}
__device__ inline uint32_t number_of(Key key) { return ~uint32_t(key); }

/// Lives in shared memory. Every thread of the block calls its functions.
struct Batch {
  Key sorted[kBatchSize];

  /// Sorts the greatest keys below `above`, and returns how many: at least `wanted`, unless those
  /// are all. `for_each_key(visit)` has the block's threads call `visit` once for every key.
  template <class Source>
  __device__ int take(Key above, int wanted, const Source& for_each_key) {
    if (collect(0, above, for_each_key) > kBatchSize) {
      collect(bound_for(above, wanted, kBatchSize, for_each_key), above, for_each_key);
    }
    const int count = count_;
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const Key key = unsorted_[i];
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += unsorted_[other] > key;
      sorted[rank] = key;
    }
    __syncthreads();
    return count;
  }

  /// A bound that the `count` greatest keys below `above` reach, and no other.
  template <class Source>
  __device__ Key cut_after(Key above, int count, const Source& for_each_key) {
    __syncthreads();
    if (threadIdx.x == 0) count_ = 0;
    __syncthreads();
    int own = 0;
    for_each_key([&](Key key) { own += key < above; });
    atomicAdd(&count_, own);
    __syncthreads();
    return count_ > count ? bound_for(above, count, count, for_each_key) : 0;
  }

 private:
  static constexpr int kDigitBits = 11, kBinsPerThread = (1 << kDigitBits) / kThreads;

  /// Returns a number above kBatchSize if they don't fit.
  template <class Source>
  __device__ int collect(Key least, Key above, const Source& for_each_key) {
    __syncthreads();
    if (threadIdx.x == 0) count_ = 0;
    __syncthreads();
    bool full = false;
    for_each_key([&](Key key) {
      if (full || key < least || key >= above) return;
      const int place = atomicAdd(&count_, 1);
      full = place >= kBatchSize;
      if (!full) unsorted_[place] = key;
    });
    __syncthreads();
    return count_;
  }

  template <class Source>
  __device__ Key bound_for(Key above, int wanted, int room, const Source& for_each_key) {
    Key least = 0, most = above - 1;  // The keys that share the digits found so far.
    int passed = 0;                   // How many are greater than those.
    for (int shift = 64 - kDigitBits;; shift = greater(shift - kDigitBits, 0)) {
      for (int bin = threadIdx.x; bin < 1 << kDigitBits; bin += kThreads) bins_[bin] = 0;
      __syncthreads();
      for_each_key([&](Key key) {
        if (least <= key && key <= most) atomicAdd(bins_ + ((key - least) >> shift), 1);
      });
      __syncthreads();

      const int top = (1 << kDigitBits) - 1 - threadIdx.x * kBinsPerThread;
      int own = 0;
      for (int i = 0; i < kBinsPerThread; ++i) own += bins_[top - i];
      int before = passed + gpu::sum_before(own);
      for (int i = 0; i < kBinsPerThread; before += bins_[top - i++]) {
        if (before < wanted && wanted <= before + bins_[top - i])
          digit_ = top - i, passed_ = before;
      }
      __syncthreads();
      passed = passed_;
      least += Key(digit_) << shift;
      most = lesser(most, least + ((Key{1} << shift) - 1));
      if (passed + bins_[digit_] <= room) return least;
      __syncthreads();
    }
  }

  Key unsorted_[kBatchSize];
  int bins_[1 << kDigitBits];
  int count_, digit_, passed_;
};

}  // namespace polykern::nms
