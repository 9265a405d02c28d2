// The options that change scores and weights, on tiles that hold queries along either side.
#pragma once

#include "ops/attention/dropout.h"
#include "ops/attention/gpu/softmax.cuh"

namespace polykern::attention {

/// Where a score belongs. It may lie past the sequence's last query or key.
struct Pair {
  int query, head, key;
};

struct Scoring {
  float scale, cap, scale_to_cap, boost;
  uint32_t threshold;
  bool drops;

  explicit Scoring(const Inputs& in)
      : scale(in.scale),
        cap(in.softcap),
        scale_to_cap(cap ? in.scale / in.softcap : 0),
        boost(1 / (1 - in.dropout)),
        threshold(in.dropout * (1 << 24)),
        drops(in.dropout != 0) {}

  /// Turns products into scores. `pair_of(j)` places element j % 8 of tile j / 8. Both passes get
  /// the same bits, since huge scores would turn a rounding into an overflow.
  template <int Count, class PairOf>
  __device__ __forceinline__ void score(const Inputs& in, const Place& at,
                                        gpu::Accumulator (&scores)[Count], const PairOf& pair_of,
                                        gpu::Accumulator* cap_slopes = nullptr) const {
    const auto update = [&](const auto& body) {
#pragma unroll
      for (int j = 0; j < 8 * Count; ++j) scores[j / 8].x[j % 8] = body(scores[j / 8].x[j % 8], j);
    };
    if (cap == 0) {
      update([&](float score, int) { return gpu::rounded_product(score, scale); });
    } else {
      update([&](float score, int j) {
        const float squashed = tanhf(score * scale_to_cap);
        if (cap_slopes) cap_slopes[j / 8].x[j % 8] = (1 - squashed) * (1 + squashed);
        return gpu::rounded_product(squashed, cap);
      });
    }
    if (in.alibi_slopes) {
      const int diagonal = in.diagonal(at, 0);
      update([&](float score, int j) {
        const Pair pair = pair_of(j);
        const gpu::AnyFloat slope(in.alibi_slopes, in.alibi_slopes.offset(at.sequence, pair.head));
        return fmaf(-slope.value(in.alibi_slopes.dtype), abs(pair.query + diagonal - pair.key),
                    score);
      });
    }
    if (!in.mask) return;
    const auto offset_of = [&](int j) {
      const Pair pair = pair_of(j);
      return in.mask.offset(at.row, pair.head, lesser<int>(pair.query, at.queries - 1),
                            lesser<int>(pair.key, at.keys - 1));
    };
    if (in.mask.dtype == DType::bool8) {
      const auto* keeps = static_cast<const uint8_t*>(in.mask.data);
      update([&](float score, int j) { return keeps[offset_of(j)] ? score : -INFINITY; });
    } else {
      update([&](float score, int j) {
        return score + gpu::AnyFloat(in.mask, offset_of(j)).value(in.mask.dtype);
      });
    }
  }

  /// What dropout multiplies a weight by.
  __device__ __forceinline__ float kept(uint64_t secret, int key) const {
    return draw<uint32_t>(secret, secret >> 32, key) < threshold ? 0 : boost;
  }
};

}  // namespace polykern::attention
