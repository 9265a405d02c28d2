// What the backward pass knows of each query, and how it finds the weights again from that. A tile
// of scores has its keys down and its queries across if `KeysDown`, and otherwise the reverse.
#pragma once

#include "ops/attention/gpu/softmax.cuh"

namespace polykern::attention {

/// Of 16 queries of one head. Those that are absent or see nothing have an lse of +inf.
struct alignas(16) QueryFacts {
  float exponent[gpu::kTile];  ///< lse as a power of two, or NaN if it is not ordinary.
  float pull[gpu::kTile];      ///< The weighted mean of the weights' gradients, less that of lse.
  float lse[gpu::kTile], lse_rest[gpu::kTile];
};

/// Likewise, for dropout.
struct alignas(16) QuerySecrets {
  uint64_t of[gpu::kTile];
};

/// This lane's part of a tile, from a number for each of its queries.
template <bool KeysDown = true>
__device__ __forceinline__ gpu::Accumulator spread(const float* of_queries) {
  if (KeysDown) {
    const float2 low = *reinterpret_cast<const float2*>(of_queries + gpu::tile_column(0));
    const float2 high = *reinterpret_cast<const float2*>(of_queries + gpu::tile_column(4));
    return {low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y};
  }
  const float upper = of_queries[gpu::tile_row(0)], lower = of_queries[gpu::tile_row(2)];
  return {upper, upper, lower, lower, upper, upper, lower, lower};
}

/// Turns scores into the exponents of two of their weights.
template <bool KeysDown = true>
__device__ __forceinline__ void find_ordinary_exponents(gpu::Accumulator& scores,
                                                        const QueryFacts& facts, float to_log2) {
  const gpu::Accumulator exponent = spread<KeysDown>(facts.exponent);
#pragma unroll
  for (int i = 0; i < 8; ++i) scores.x[i] = fmaf(scores.x[i], to_log2, -exponent.x[i]);
}

/// The same for scores of any size, which are first multiplied by `score_scale`.
template <bool KeysDown = true>
__device__ __forceinline__ void find_exponents(gpu::Accumulator& scores, const QueryFacts& facts,
                                               float score_scale) {
  const gpu::Accumulator lse = spread<KeysDown>(facts.lse), rest = spread<KeysDown>(facts.lse_rest);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    scores.x[i] =
        ((gpu::rounded_product(scores.x[i], score_scale) - lse.x[i]) - rest.x[i]) * kLog2E;
}

/// Whether `Count` strips are `whole` and have ordinary exponents. The whole team must call this.
template <int Count>
__device__ __forceinline__ bool are_ordinary(const QueryFacts* facts, bool whole) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Count; i += 2)
    sum += facts[lesser(i + gpu::tile_lane() / gpu::kTile, Count - 1)]
               .exponent[gpu::tile_lane() % gpu::kTile];
  return !gpu::team_ballot(sum != sum || !whole);
}

/// Hides the pairs that the band does, in tiles with this corner.
template <bool KeysDown = true, int Count>
__device__ __forceinline__ void hide_outside(gpu::Accumulator (&exponents)[Count], const Band& band,
                                             int row, int column) {
  const auto kept = [&](int own) {
    if (!KeysDown) return band.keys_of(own, own);
    return own < band.present.end ? band.queries_of(own, own) : Range{};
  };
  hide(exponents, column, {kept(row + gpu::tile_row(0)), kept(row + gpu::tile_row(2))});
}

}  // namespace polykern::attention
