// The gradients of the decays within a chunk, for one channel. Each write is followed
// forward through the decays, and its gradient back. A gate's gradient is thus a sum of terms that
// all hold its decay, and stays accurate however small that is.
#pragma once

#include "ops/kda/gpu/round.cuh"

namespace polykern::kda {

using Column = float[kChunk];

struct DecayGradients {
  Column q, k, decay;
  Column dq, dk, dg;  // The first two start as the gradients of Q and K.

  /// Comes first. The state that the chunk starts from counts as a write of 1 before it.
  __device__ __forceinline__ void follow_state(float by_chunk_decay) {
    Column decayed;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) decayed[i] = i ? decayed[i - 1] * decay[i] : decay[i];
    float pull = by_chunk_decay;
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      pull += dq[i] * q[i];
      pull += dk[i] * k[i];
      dg[i] = pull * decayed[i];
      dq[i] *= decayed[i];
      dk[i] *= decayed[i];
      pull *= decay[i];
    }
  }

  /// For each j in order, given the gradients of W[j] and of column j of L and M. Completes token
  /// j's gradients, and returns that of its write.
  __device__ __forceinline__ float follow_write(int j, float beta, float by_written,
                                                const Column& by_overlap, const Column& by_score) {
    Column decayed;
    decayed[j] = k[j] * beta;
    dq[j] += by_score[j] * decayed[j];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i > j) decayed[i] = decayed[i - 1] * decay[i];
    }
    float pull = by_written;
#pragma unroll
    for (int i = kChunk - 1; i > 0; --i) {
      if (i <= j) continue;
      const float own = by_score[i] * q[i] + by_overlap[i] * k[i];
      pull = i + 1 < kChunk ? pull * decay[i + 1] + own : pull + own;
      dq[i] += by_score[i] * decayed[i];
      dk[i] += by_overlap[i] * decayed[i];
      dg[i] += pull * decayed[i];
    }
    pull = (j + 1 < kChunk ? pull * decay[j + 1] : pull) + by_score[j] * q[j];
    dk[j] += pull * beta;
    return pull;
  }
};

}  // namespace polykern::kda
