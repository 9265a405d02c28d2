// What the chunked GPU kernels hand each other for one chunk of one head. chunks.cuh names the
// parts.
#pragma once

#include "gpu/tile/tile.cuh"
#include "polykern/ops/kda.h"
#include "runtime/portable.h"

namespace polykern::kda {

using namespace gpu;

constexpr int kChunk = kTile;
/// Keys and values are padded to whole slabs of this many channels.
constexpr int kSlab = kPanelColumns;
constexpr int kSlabTiles = kSlab / kTile;

enum Operand { kQuery, kMinusKey, kWrite, kOperands };
enum Mix { kSolve, kScores, kMixes };  // (I + L)^-1 - I and M, or the gradients of L and M.

template <class T>
struct DenseTile {
  T rows[kTile][kChunk];

  __device__ __forceinline__ T* at(int row, int column) { return &rows[row][column]; }
};

/// The gradient of Q, K or W in 16 channels of a panel, whose place it takes. It is transposed, and
/// divided by its `grad_factors`.
template <class T>
__device__ __forceinline__ auto& grad_tile(Panel<T>& panel, int index) {
  using Stored = std::conditional_t<std::is_same_v<T, Float16>, BlockedTile, DenseTile<T>>;
  return reinterpret_cast<Stored*>(&panel)[index];
}

/// Where a channel's decay lies, so that those of a lane's columns in a tile are together.
__device__ __forceinline__ int decay_place(int channel) {
  return (channel & ~14) | (channel & 6) << 1 | (channel & 8) >> 2;
}

/// The decays and then the operands follow it in memory. The backward pass overwrites those and the
/// mixes with their gradients.
template <class T>
struct alignas(128) Record {
  union {
    StoredTile<T> mixes[kMixes];
    float mix_grads[kMixes][kChunk][kChunk];  // Transposed.
  };
  float norm_factors[kChunk][2];  // Of q and k.
  float betas[kChunk][2];         // Beta, and its derivative by the raw input.
  float grad_factors[kOperands][kKdaMaxHeadSize / kTile];

  __device__ __forceinline__ float* decays() { return reinterpret_cast<float*>(this + 1); }

  /// [slab, operand]
  __device__ __forceinline__ Panel<T>* panels(int keys) {
    return reinterpret_cast<Panel<T>*>(decays() + keys);
  }

  POLYKERN_INLINE static int bytes(int keys) {
    return sizeof(Record) + keys * sizeof(float) + keys / kSlab * kOperands * sizeof(Panel<T>);
  }
};

}  // namespace polykern::kda
