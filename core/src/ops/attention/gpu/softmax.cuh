// Online softmax, over tiles of scores that come a few keys at a time. A lane works on two rows.
#pragma once

#include <cmath>

#include "gpu/elements.cuh"
#include "gpu/tile/rows.cuh"
#include "ops/attention/gpu/schedule.cuh"

namespace polykern::attention {

constexpr float kLog2E = 1.44269504088896341f;

/// Up to this size, one fused operation finds a score's exponent as well as 16-bit weights need.
constexpr float kOrdinaryExponent = 1024;

/// Which of a lane's two rows its element i is in.
__device__ __forceinline__ int half_of(int i) { return i / 2 % 2; }

/// Sets to -inf all but the columns that each of the lane's rows keeps.
template <int Count>
__device__ __forceinline__ void hide(gpu::Accumulator (&scores)[Count], int first_column,
                                     const Range (&kept)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = first_column + gpu::tile_column(0);
    const int begin = kept[half].begin - own, end = kept[half].end - own;
#pragma unroll
    for (int j = 0; j < 4 * Count; ++j) {
      float& score = scores[j / 4].x[j / 2 % 2 * 4 + half * 2 + j % 2];
      const int column = j / 2 * 8 + j % 2;
      if (column < begin || column >= end) score = -INFINITY;
    }
  }
}

/// Of a whole row.
struct RowTotal {
  float largest, total;  ///< The sum of exponentials is total * exp(largest).

  /// Takes in other keys, and gives the factors for the two sides' accumulators.
  __device__ __forceinline__ void join(const RowTotal& other, float& own, float& theirs) {
    const float most = fmaxf(largest, other.largest), base = most == -INFINITY ? 0 : most;
    own = gpu::fast_exp2((largest - base) * kLog2E);
    theirs = gpu::fast_exp2((other.largest - base) * kLog2E);
    *this = {most, total * own + other.total * theirs};
  }

  /// Takes in the head's sink, and gives the factor that turns the accumulators into results.
  __device__ __forceinline__ float close(const Inputs& in, int head) {
    float own = 1, of_sink;
    if (in.sinks) join({gpu::load_any(in.sinks, in.sinks.offset(head)), 1}, own, of_sink);
    return total == 0 ? 0 : own * gpu::fast_reciprocal(total);
  }

  __device__ __forceinline__ void write(const Forward& pass, int64_t row, int64_t head,
                                        int64_t step) const {
    const float log_total = __logf(total), lse = largest + log_total;
    *pass.lse.at<float>(row, head, step) = lse;
    if (pass.lse_rest)
      *pass.lse_rest.at<float>(row, head, step) = total == 0 ? 0 : (largest - lse) + log_total;
  }
};

class Softmax {
 public:
  /// Turns scores into weights, where a score times `to_log2` is its exponent of two. `rescale`
  /// gets what the rows' accumulators must be multiplied by.
  template <bool Exact, int Count>
  __device__ __forceinline__ void update(gpu::Accumulator (&scores)[Count], float to_log2,
                                         float (&rescale)[2]) {
    float most[4] = {largest_[0], -INFINITY, largest_[1], -INFINITY}, base[2], exponent[2];
#pragma unroll
    for (int j = 0; j < 8 * Count; ++j) most[j % 4] = fmaxf(most[j % 4], scores[j / 8].x[j % 8]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = fmaxf(most[2 * half], most[2 * half + 1]);
      largest = fmaxf(largest, gpu::shuffle_xor(largest, 1));
      largest = fmaxf(largest, gpu::shuffle_xor(largest, 2));
      base[half] = largest == -INFINITY ? 0 : largest;
      exponent[half] = base[half] * to_log2;
      rescale[half] = gpu::fast_exp2((largest_[half] - base[half]) * to_log2);
      largest_[half] = largest;
    }
    if (Exact ||
        gpu::team_ballot(fmaxf(fabsf(exponent[0]), fabsf(exponent[1])) > kOrdinaryExponent)) {
#pragma unroll
      for (int j = 0; j < 8 * Count; ++j) scores[j / 8].x[j % 8] -= base[half_of(j)];
      exponent[0] = exponent[1] = 0;
    }
    float sums[2] = {total_[0] * rescale[0], total_[1] * rescale[1]};
#pragma unroll
    for (int j = 0; j < 8 * Count; ++j) {
      float& score = scores[j / 8].x[j % 8];
      score = gpu::fast_exp2(fmaf(score, to_log2, -exponent[half_of(j)]));
      sums[half_of(j)] += score;
    }
    total_[0] = sums[0], total_[1] = sums[1];
  }

  /// `scale` is what scores still had to be multiplied by. The whole team must call this.
  __device__ __forceinline__ RowTotal finish(int half, float scale) const {
    float total = total_[half] + gpu::shuffle_xor(total_[half], 1);
    total += gpu::shuffle_xor(total, 2);
    return {gpu::rounded_product(largest_[half], scale), total};
  }

  __device__ __forceinline__ float& lane_total(int half) { return total_[half]; }

 private:
  float largest_[2] = {-INFINITY, -INFINITY};
  float total_[2] = {};  ///< Of this lane's columns.
};

/// Whether a call's scores are q . k times a positive number, with nothing else done to them.
inline bool has_plain_scores(const Inputs& in) {
  const float to_log2 = static_cast<float>(in.scale) * kLog2E;
  return !in.mask && !in.alibi_slopes && in.softcap == 0 && in.dropout == 0 && to_log2 > 1e-30f &&
         std::isfinite(to_log2);
}

}  // namespace polykern::attention
