// Transposes small matrices of 32-bit or 64-bit elements in registers.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

/// The first or the second halves of both vectors, a lane of each in turn.
template <int Half, class V, int... Lane>
POLYKERN_INLINE V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, BitsOf<V>{(Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...});
#endif
}

/// Each round moves one bit of a row's number into the lane's.
template <class V, int Lanes>
POLYKERN_INLINE void transpose(V (&square)[Lanes]) {
  constexpr std::make_integer_sequence<int, Lanes> kEach;
#pragma GCC unroll 4
  for (int round = 1; round < Lanes; round *= 2) {
    V next[Lanes];
#pragma GCC unroll 8
    for (int i = 0; i < Lanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + Lanes / 2], kEach);
      next[2 * i + 1] = interleave<1>(square[i], square[i + Lanes / 2], kEach);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Lanes; ++i) square[i] = next[i];
  }
}

/// It reads and writes whole squares, and takes the rows after the last as zeros.
template <class R>
void transpose(const R* from, int64_t from_pitch, int rows, int columns, R* to, int64_t to_pitch) {
  for (int row = 0; row < rows; row += kLanes<R>) {
    for (int column = 0; column < columns; column += kLanes<R>) {
      Vec<R> square[kLanes<R>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<R>; ++i)
        square[i] = row + i < rows ? load(from + (row + i) * from_pitch + column) : Vec<R>{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<R>; ++i) store(to + (column + i) * to_pitch + row, square[i]);
    }
  }
}

}  // namespace
}  // namespace polykern::cpu
