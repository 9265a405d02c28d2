#pragma once

#include "runtime/portable.h"

namespace polykern::gemm {

/// Numbers a result's tiles down bands of a few rows, so that those under way share their inputs.
struct TileOrder {
  static constexpr int kBand = 8;
  int down, across;

  POLYKERN_INLINE TileOrder(int64_t rows, int tile_rows, int64_t columns, int tile_columns)
      : down(ceil_div(rows, tile_rows)), across(ceil_div(columns, tile_columns)) {}

  POLYKERN_INLINE int64_t count() const { return int64_t{down} * across; }

  struct Place {
    int row, column;
  };

  POLYKERN_INLINE Place place(int number) const {
    const int top = number / (kBand * across) * kBand, within = number - top * across;
    const int height = lesser(int{kBand}, down - top);
    return {top + within % height, within / height};
  }
};

}  // namespace polykern::gemm
