// What the float32 kernels hand each other for one chunk of one head. chunks.cuh names the parts.
#pragma once

#include "ops/kda/gpu/round.cuh"

namespace polykern::kda::float32 {

enum Operand { kQuery, kMinusKey, kWrite, kOperands };
enum Mix { kSolve, kScores, kMixes };  // (I + L)^-1 - I and M, or the gradients of L and M.

using StoredTile = Padded<float, kTile, kTile>;
using Panel = Padded<float, kChunk, kSlab>;
using DenseTile = Padded<float, kTile, kChunk, 0>;

/// The gradient of Q, K or W in 16 channels of a panel, whose place it takes. It is transposed.
__device__ __forceinline__ DenseTile& grad_tile(Panel& panel, int index) {
  return reinterpret_cast<DenseTile*>(&panel)[index];
}

/// The decays and then the operands follow it in memory. The backward pass overwrites those and the
/// mixes with their gradients.
struct alignas(128) Record {
  union {
    StoredTile mixes[kMixes];
    float mix_grads[kMixes][kChunk][kChunk];  // Transposed.
  };
  float norm_factors[kChunk][2];  // Of q and k.
  float betas[kChunk][2];         // Beta, and its derivative by the raw input.

  __device__ __forceinline__ float* decays() { return reinterpret_cast<float*>(this + 1); }

  /// [slab, operand]
  __device__ __forceinline__ Panel* panels(int keys) {
    return reinterpret_cast<Panel*>(decays() + keys);
  }

  POLYKERN_INLINE static int bytes(int keys) {
    return sizeof(Record) + keys * sizeof(float) + keys / kSlab * kOperands * sizeof(Panel);
  }
};

}  // namespace polykern::kda::float32
