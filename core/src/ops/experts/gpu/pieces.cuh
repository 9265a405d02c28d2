// What the grouped GEMMs' epilogues do to 16 bytes of a row, and to the gates beside their ups.
#pragma once

#include "gpu/tile/rows.cuh"
#include "math/scalar_math.cuh"
#include "ops/experts/gating.h"

namespace polykern::experts {

using namespace gpu;

template <class T>
struct Piece {
  static constexpr int kWidth = kPieceWidth<T>;
  float x[kWidth];

  __device__ __forceinline__ static Piece of(uint4 packed) {
    Piece piece;
    load_pairs<kWidth>(reinterpret_cast<const T*>(&packed), piece.x);
    return piece;
  }

  __device__ __forceinline__ uint4 packed() const {
    uint4 words;
    store_pairs<kWidth>(reinterpret_cast<T*>(&words), x);
    return words;
  }

  __device__ __forceinline__ static Piece read(const T* row, int column, const RowLayout& layout) {
    return of(read_piece(row, column, layout));
  }

  __device__ __forceinline__ void write(T* row, int column, const RowLayout& layout) const {
    write_piece(row, column, layout, packed());
  }

  __device__ __forceinline__ void add_bias(const Product& pass, int expert, int column) {
    if (!pass.bias) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      x[i] += load_any(pass.bias, pass.bias.offset(expert, lesser(column + i, pass.columns() - 1)));
  }
};

/// A piece's worth of gates and their ups, in the order in which they are stored.
template <class T>
struct GatesAndUps {
  static constexpr int kWidth = kPieceWidth<T>;
  Piece<T> first, second;

  __device__ __forceinline__ static GatesAndUps of(const Piece<T>& gates, const Piece<T>& ups,
                                                   bool interleaved) {
    if (!interleaved) return {gates, ups};
    GatesAndUps both;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Piece<T>& from = i % 2 ? ups : gates;
      both.first.x[i] = from.x[i / 2], both.second.x[i] = from.x[(kWidth + i) / 2];
    }
    return both;
  }

  __device__ __forceinline__ void split(Piece<T>& gates, Piece<T>& ups, bool interleaved) const {
    gates = first, ups = second;
    if (!interleaved) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Piece<T>& from = 2 * i < kWidth ? first : second;
      gates.x[i] = from.x[2 * i % kWidth], ups.x[i] = from.x[2 * i % kWidth + 1];
    }
  }

  __device__ __forceinline__ static GatesAndUps read(const T* row, int gate,
                                                     const RowLayout& layout, bool interleaved) {
    return {Piece<T>::read(row, interleaved ? 2 * gate : gate, layout),
            Piece<T>::read(interleaved ? row : row + layout.size * layout.stride,
                           interleaved ? 2 * gate + kWidth : gate, layout)};
  }

  __device__ __forceinline__ void write(T* row, int gate, const RowLayout& layout,
                                        bool interleaved) const {
    first.write(row, interleaved ? 2 * gate : gate, layout);
    second.write(interleaved ? row : row + layout.size * layout.stride,
                 interleaved ? 2 * gate + kWidth : gate, layout);
  }
};

using ScalarGating = Gating<math::ScalarMath>;

/// Of marked gates and ups.
template <class T>
__device__ __forceinline__ Piece<T> hidden_of(const ScalarGating& gating, const Piece<T>& gates,
                                              const Piece<T>& ups) {
  Piece<T> hidden;
#pragma unroll
  for (int i = 0; i < hidden.kWidth; ++i) hidden.x[i] = gating(gates.x[i], ups.x[i]).value;
  return hidden;
}

/// Turns gates and ups into their gradients, and `values` from the hidden values' unweighted
/// gradient into those values times `weight`. Returns the first `count` values' part of the
/// weight's gradient.
template <class T>
__device__ __forceinline__ float differentiate(const ScalarGating& gating, Piece<T>& gates,
                                               Piece<T>& ups, Piece<T>& values, float weight,
                                               int count = kPieceWidth<T>) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < values.kWidth; ++i) {
    const auto hidden = gating(gates.x[i], ups.x[i]);
    if (i < count) dot += values.x[i] * hidden.value;
    const float grad = values.x[i] * weight;
    gates.x[i] = grad * hidden.by_gate, ups.x[i] = grad * hidden.by_up;
    values.x[i] = hidden.value * weight;
  }
  return dot;
}

}  // namespace polykern::experts
