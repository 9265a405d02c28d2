// The candidates of one class, as a source of keys for a batch. Each thread scans the same boxes
// every time, so it alone uses their flags.
#pragma once

#include "ops/nms/batches.cuh"
#include "ops/nms/kernels.h"

namespace polykern::nms {

/// A thread loads this many scores at once, and has one word of flags for them.
constexpr int kInFlight = 12, kScanned = kInFlight * kThreads;

POLYKERN_INLINE int64_t flag_words(const Call& call) {
  return ceil_div(call.boxes_per_class, kScanned) * kThreads;
}

template <class T>
class Candidates {
 public:
  __device__ Candidates(const Call& call, int64_t image, int64_t label, uint16_t* flags)
      : scores_(call.scores.at<T>(image, label, 0)),
        stride_(call.scores.inner_stride()),
        flags_(flags + threadIdx.x),
        count_(call.boxes_per_class),
        least_score_(call.score_threshold) {}

  template <class Visit>
  __device__ void operator()(const Visit& visit) const {
    const uint16_t* word = flags_;
    for (int first = threadIdx.x; first < count_; first += kScanned, word += kThreads) {
      const int dropped = has_dropped_ ? *word : 0;
      T values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        values[i] = scores_[lesser(first + i * kThreads, count_ - 1) * stride_];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int number = first + i * kThreads;
        const float score = gpu::to_float(values[i]);
        if (number < count_ && score > least_score_ && !(dropped >> i & 1))
          visit(key_of(gpu::sort_key(score), number));
      }
    }
  }

  /// Later scans leave out the keys for which `test` holds.
  template <class Test>
  __device__ void drop_if(const Test& test) {
    uint16_t* word = flags_;
    for (int first = threadIdx.x; first < count_; first += kScanned, word += kThreads) {
      int dropped = has_dropped_ ? *word : 0;
#pragma unroll 1
      for (int i = 0, number = first; i < kInFlight && number < count_; ++i, number += kThreads) {
        if (dropped >> i & 1) continue;
        const float score = gpu::to_float(scores_[number * stride_]);
        if (!(score > least_score_) || test(key_of(gpu::sort_key(score), number)))
          dropped |= 1 << i;
      }
      *word = dropped;
    }
    has_dropped_ = true;
  }

 private:
  const T* scores_;
  int64_t stride_;
  uint16_t* flags_;
  int count_;
  float least_score_;
  bool has_dropped_ = false;
};

}  // namespace polykern::nms
