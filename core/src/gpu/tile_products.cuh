// Products of whole grids of tiles, in which every tile that is loaded serves a row or a column.
#pragma once

#include "gpu/tile.cuh"

namespace polykern::gpu {

/// sums += a column of tiles times the 16 rows of the right side from `term` on, starting at
/// `column`. Both count after any transposing.
template <Read How, class T, class Sum, int Down, int Across, class Matrix>
__device__ __forceinline__ void add_outer(Tile<Sum> (&sums)[Down][Across],
                                          const Tile<T> (&left)[Down], Matrix& right, int term,
                                          int column) {
  const auto row_of = [&](int j) { return How == Read::plain ? term : column + j * kTile; };
  const auto column_of = [&](int j) { return How == Read::plain ? column + j * kTile : term; };
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      const Left<float> spread(left[i]);
#pragma unroll
      for (int j = 0; j < Across; ++j)
        add_product<How>(sums[i][j], spread, right, row_of(j), column_of(j));
    }
  } else {
#pragma unroll
    for (int j = 0; j < Across; ++j) {
      const auto tile = Tile<T>::template load<How, true>(right, row_of(j), column_of(j));
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        if constexpr (std::is_same_v<Sum, float>) {
          multiply_add<T>(sums[i][j].x, left[i].words, tile.words);
        } else {
          multiply_add<T>(sums[i][j].words, left[i].words, tile.words);
        }
      }
    }
  }
}

/// sums += the part of left times right whose corner is at `row` and `column`.
template <Read HowLeft, Read HowRight, int Terms, class T, class Sum, int LeftRows, int LeftColumns,
          int Down, int Across, class Matrix>
__device__ __forceinline__ void add_matrix_product(Tile<Sum> (&sums)[Down][Across],
                                                   Padded<T, LeftRows, LeftColumns>& left,
                                                   Matrix& right, int row, int column) {
  // Unrolled float32 products would outgrow the instruction cache.
  constexpr int kUnroll = sizeof(T) == 2 ? Terms / kTile : 1;
#pragma unroll kUnroll
  for (int term = 0; term < Terms; term += kTile) {
    Tile<T> tiles[Down];
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      tiles[i] = HowLeft == Read::plain
                     ? Tile<T>::template load<HowLeft>(left, row + i * kTile, term)
                     : Tile<T>::template load<HowLeft>(left, term, row + i * kTile);
    }
    add_outer<HowRight>(sums, tiles, right, term, column);
  }
}

}  // namespace polykern::gpu
