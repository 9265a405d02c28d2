// The last steps of the gradients with a gate for each channel. A lane has one channel of one
// chunk, and four neighbouring lanes have a stretch.
#pragma once

#include "math/reductions.cuh"
#include "ops/kda/gpu/decay_gradients.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {

/// The gradients of A and P within a chunk, transposed. The padding spreads chunks over the banks.
struct WithinChunk {
  Column columns[kReaders][kChunk];
  float4 padding;

  __device__ __forceinline__ void store(int which, const Accumulator& tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) columns[which][tile_column(i)][tile_row(i)] = tile.x[i];
  }

  /// Completes `chunk`, given the gradients of its whole decay and of its W.
  __device__ __forceinline__ void follow(DecayGradients& chunk, float by_decay,
                                         const Column& by_written) const {
    chunk.follow_state(by_decay);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      Column own[kReaders];
#pragma unroll
      for (int n = 0; n < kReaders * kChunk; n += 4) {
        if (n % kChunk + 3 >= j)
          load_pairs<4>(&columns[n / kChunk][j][n % kChunk], &own[n / kChunk][n % kChunk]);
      }
      chunk.follow_write(j, 1, by_written[j], own[kKeys], own[kQueries]);
    }
  }
};

/// Turns the gradients of log decays into those of `raw` sigmoid or softplus gates. Returns the
/// terms of dt_bias and A_log, over the stretch's `tokens`.
__device__ __forceinline__ float2 pass_gates(const Inputs& in, const Gates<1>& gates,
                                             const Column& raw, Column& grads, int tokens) {
  if (tokens < kStretch) {
#pragma unroll
    for (int t = 0; t < kChunk; ++t)
      grads[t] = t < tokens - tile_lane() % 4 * kChunk ? grads[t] : 0;
  }
  float2 terms = {};
  const auto through = [&](auto gate) {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const Math::Gated at = gates.with_slopes<gate()>(in, raw[t], 0);
      terms.y += grads[t] * at.by_log_rate;
      terms.x += grads[t] *= at.by_input;
    }
  };
  in.gate == kKdaGateSigmoid ? through(std::integral_constant<KdaGate, kKdaGateSigmoid>{})
                             : through(std::integral_constant<KdaGate, kKdaGateSoftplus>{});
  return {wave_sum(terms.x, 4), wave_sum(terms.y, 4)};
}

}  // namespace polykern::kda::tensor_cores
