// The options that change scores and weights, on tiles that hold queries along either side.
#pragma once

#include "ops/attention/dropout.h"
#include "ops/attention/gpu/softmax.cuh"

namespace polykern::attention {

/// Where a score belongs. It may lie past the sequence's last query or key.
struct Pair {
  int query, head, key;
};

template <int Count, class Body>
__device__ __forceinline__ void update_each(gpu::Accumulator (&tiles)[Count], const Body& body) {
#pragma unroll
  for (int j = 0; j < 8 * Count; ++j) tiles[j / 8].x[j % 8] = body(tiles[j / 8].x[j % 8], j);
}

struct Scoring {
  /// Up to this cap, `fast_tanh` errs by less than the rounding of a 16-bit weight.
  static constexpr float kMostFastCap = 128;

  float scale, cap, scale_to_cap, boost;
  /// Scores are found in this unit, so that most calls need no multiplication before the softmax's
  /// own. `to_units` takes a product there, or its tanh, and `per_unit` takes a score.
  float unit, to_units, per_unit;
  uint32_t threshold;
  bool drops;

  explicit Scoring(const Inputs& in)
      : scale(in.scale),
        cap(in.softcap),
        scale_to_cap(cap ? in.scale / in.softcap : 0),
        boost(1 / (1 - in.dropout)),
        threshold(dropout_threshold(in.dropout)),
        drops(in.dropout != 0) {
    const float factor = cap ? cap : scale;
    // In another unit, the most negative float would not stay finite.
    const bool adds = in.mask && in.mask.dtype != DType::bool8;
    unit = !adds && factor > 1e-10f && factor < 1e10f ? factor : 1;
    to_units = factor / unit, per_unit = 1 / unit;
  }

  /// Turns products of T into scores, but for the mask. `pair_of(j)` places element j % 8 of tile j
  /// / 8. Both passes get the same bits, since huge scores would turn a rounding into an overflow.
  template <class T, int Count, class PairOf>
  __device__ __forceinline__ void score(const Inputs& in, const Place& at,
                                        gpu::Accumulator (&scores)[Count], const PairOf& pair_of,
                                        gpu::Accumulator* cap_slopes = nullptr) const {
    const auto update = [&](const auto& body) { update_each(scores, body); };
    if (cap != 0) {
      if (sizeof(T) == 2 && cap <= kMostFastCap) {
        update([&](float score, int) { return gpu::fast_tanh(score * scale_to_cap); });
      } else {
        update([&](float score, int) { return tanhf(score * scale_to_cap); });
      }
#pragma unroll
      for (int j = 0; j < 8 * Count && cap_slopes; ++j) {
        const float squashed = scores[j / 8].x[j % 8];
        cap_slopes[j / 8].x[j % 8] = fmaf(-squashed, squashed, 1);
      }
    }
    update([&](float score, int) { return gpu::rounded_product(score, to_units); });
    if (in.alibi_slopes) {
      const int diagonal = in.diagonal(at, 0);
      update([&](float score, int j) {
        const Pair pair = pair_of(j);
        return fmaf(-slope(in, at.sequence, pair.head), abs(pair.query + diagonal - pair.key),
                    score);
      });
    }
  }

  template <class T, int Count, class PairOf>
  __device__ __forceinline__ static void add_mask(const Inputs& in, const Place& at,
                                                  gpu::Accumulator (&scores)[Count],
                                                  const PairOf& pair_of) {
    if (!in.mask) return;
    const auto update = [&](const auto& body) { update_each(scores, body); };
    const auto offset_of = [&](int j) {
      const Pair pair = pair_of(j);
      return in.mask.offset(at.row, pair.head, lesser<int>(pair.query, at.queries - 1),
                            lesser<int>(pair.key, at.keys - 1));
    };
    if (in.mask.dtype == DType::bool8) {
      const auto* keeps = static_cast<const uint8_t*>(in.mask.data);
      update([&](float score, int j) { return keeps[offset_of(j)] ? score : -INFINITY; });
    } else if (sizeof(T) == 2 && in.mask.dtype == in.q.dtype) {
      const auto* added = static_cast<const T*>(in.mask.data);
      update([&](float score, int j) { return score + gpu::to_float(added[offset_of(j)]); });
    } else {
      update([&](float score, int j) {
        return score + gpu::AnyFloat(in.mask, offset_of(j)).value(in.mask.dtype);
      });
    }
  }

  /// ALiBi's, in units.
  __device__ __forceinline__ float slope(const Inputs& in, int64_t sequence, int head) const {
    return gpu::load_any(in.alibi_slopes, in.alibi_slopes.offset(sequence, head)) * per_unit;
  }

  __device__ __forceinline__ bool is_dropped(uint64_t secret, int key) const {
    return draw<uint32_t>(secret, secret >> 32, key) < threshold;
  }
  /// What dropout multiplies a weight by.
  __device__ __forceinline__ float kept(uint64_t secret, int key) const {
    return is_dropped(secret, key) ? 0 : boost;
  }
};

}  // namespace polykern::attention
