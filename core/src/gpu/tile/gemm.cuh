// GEMMs on whole grids of tiles, in which every tile that is loaded serves a row or a column.
#pragma once

#include "gpu/tile/tile.cuh"

namespace polykern::gpu {

/// acc += a column of tiles times the 16 rows of the right side from `k0` on, starting at
/// `column`. Both count after any transposing. `FloatLeft` multiplies float32.
template <Read How, class FloatLeft = Left<float>, class T, class Acc, int Down, int Across,
          class Matrix>
__device__ __forceinline__ void add_outer(Tile<Acc> (&acc)[Down][Across],
                                          const Tile<T> (&left)[Down], Matrix& right, int k0,
                                          int column) {
  const auto row_of = [&](int j) { return How == Read::plain ? k0 : column + j * kTile; };
  const auto column_of = [&](int j) { return How == Read::plain ? column + j * kTile : k0; };
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      const FloatLeft spread(left[i]);
#pragma unroll
      for (int j = 0; j < Across; ++j)
        spread.template add_product<How>(acc[i][j], right, row_of(j), column_of(j));
    }
  } else {
#pragma unroll
    for (int j = 0; j < Across; ++j) {
      const auto tile = Tile<T>::template load<How, true>(right, row_of(j), column_of(j));
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        if constexpr (std::is_same_v<Acc, float>) {
          multiply_add<T>(acc[i][j].x, left[i].words, tile.words);
        } else {
          multiply_add<T>(acc[i][j].words, left[i].words, tile.words);
        }
      }
    }
  }
}

/// acc += the part of left times right whose corner is at `row` and `column`.
template <Read HowLeft, Read HowRight, int SizeK, class FloatLeft = Left<float>, class T, class Acc,
          int LeftRows, int LeftColumns, int Down, int Across, class Matrix>
__device__ __forceinline__ void add_matrix_product(Tile<Acc> (&acc)[Down][Across],
                                                   Padded<T, LeftRows, LeftColumns>& left,
                                                   Matrix& right, int row, int column) {
  // Unrolled float32 MMAs would outgrow the instruction cache.
  constexpr int kUnroll = sizeof(T) == 2 ? SizeK / kTile : 1;
#pragma unroll kUnroll
  for (int k0 = 0; k0 < SizeK; k0 += kTile) {
    Tile<T> tiles[Down];
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      tiles[i] = HowLeft == Read::plain
                     ? Tile<T>::template load<HowLeft>(left, row + i * kTile, k0)
                     : Tile<T>::template load<HowLeft>(left, k0, row + i * kTile);
    }
    add_outer<HowRight, FloatLeft>(acc, tiles, right, k0, column);
  }
}

}  // namespace polykern::gpu
