// Split bfloat16: a float32 operand as the sum of a high and a low bfloat16 part. That has 16 bits
// of precision and float32's range, so it needs no scale. A product of two takes three MMAs.
#pragma once

#include "gpu/tile/tile.cuh"

namespace polykern::gpu {

using Part = Tile<BFloat16>;

__device__ __forceinline__ void split_pair(float first, float second, uint32_t& high,
                                           uint32_t& low) {
  float rounded[2];
  unpack_pair<BFloat16>(high = pack_pair<BFloat16>(first, second), rounded);
  low = pack_pair<BFloat16>(first - rounded[0], second - rounded[1]);
}

struct SplitTile {
  Part high, low;

  __device__ __forceinline__ static SplitTile of(const Accumulator& acc) {
    SplitTile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      split_pair(acc.x[2 * i], acc.x[2 * i + 1], tile.high.words[i], tile.low.words[i]);
    return tile;
  }

  /// From shared memory, where the low part lies to the right of the high one.
  template <Read How, bool FlipBlocks = false, class Matrix>
  __device__ __forceinline__ static SplitTile load(Matrix& matrix, int row, int column) {
    return {Part::load<How, FlipBlocks>(matrix, row, column),
            Part::load<How, FlipBlocks>(matrix, row, column + kTile)};
  }

  template <class Matrix>
  __device__ __forceinline__ void store(Matrix& matrix, int row, int column) const {
    high.store(matrix, row, column), low.store(matrix, row, column + kTile);
  }
};

// acc += left times right, whose blocks are flipped.

__device__ __forceinline__ void multiply_add(Accumulator& acc, const Part& left,
                                             const Part& right) {
  multiply_add<BFloat16>(acc.x, left.words, right.words);
}

__device__ __forceinline__ void multiply_add(Accumulator& acc, const Part& left,
                                             const SplitTile& right) {
  multiply_add(acc, left, right.low), multiply_add(acc, left, right.high);
}

__device__ __forceinline__ void multiply_add(Accumulator& acc, const SplitTile& left,
                                             const SplitTile& right) {
  multiply_add(acc, left.low, right.high), multiply_add(acc, left.high, right);
}

}  // namespace polykern::gpu
