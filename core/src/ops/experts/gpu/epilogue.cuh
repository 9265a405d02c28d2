// The portable GEMM's epilogues. They read float32 results from shared memory, so that each thread
// has 16 bytes of a row to write, and the gates beside their ups.
#pragma once

#include "math/reductions.cuh"
#include "ops/experts/gpu/blocks.cuh"
#include "ops/experts/gpu/pieces.cuh"

namespace polykern::experts {

constexpr int kThreads = 128;

/// With the layouts of its rows. Where gates come before ups, a layout is that of either half.
struct LaidOutProduct : Product {
  RowLayout out_layout, preactivation_layout, weighted_layout;

  explicit LaidOutProduct(const Product& product) : Product(product) {
    const int both = gate.interleaved ? 2 * width() : width();
    out_layout = {out, epilogue == Epilogue::gate_backward ? both : width()};
    if (preactivation) preactivation_layout = {preactivation, both};
    if (weighted) weighted_layout = {weighted, width()};
  }
};

/// `columns` of the product for some rows, which lie `pitch` apart. Where gates come before ups,
/// each has half of them. `left` counts the product's columns, or beside a gate the gates.
struct Results {
  const float* values;
  int pitch, columns, left;
  Block block;

  template <class T>
  __device__ __forceinline__ Piece<T> piece(int row, int column) const {
    Piece<T> piece;
#pragma unroll
    for (int i = 0; i < piece.kWidth; i += 4)
      load_pairs<4>(values + row * pitch + column + i, piece.x + i);
    return piece;
  }
};

template <class T>
__device__ __forceinline__ T* preactivation_of(const Product& pass, int row) {
  return pass.preactivation.at<T>(pass.sources.tokens[row], pass.sources.choices[row], 0);
}

/// Calls `body(row, column)` for the pieces of `columns` that fall to this thread. All threads take
/// as many turns, so a row may lie past the block.
template <class T, class Body>
__device__ __forceinline__ void for_own_pieces(const Results& results, int columns,
                                               const Body& body) {
  const int across = columns / kPieceWidth<T>, down = kThreads / across;
#pragma unroll 1
  for (int top = 0; top < results.block.count; top += down)
    body(top + int(threadIdx.x) / across, int(threadIdx.x) % across * kPieceWidth<T>);
}

template <class T>
__device__ __forceinline__ void finish_plain(const LaidOutProduct& pass, const Results& results) {
  const Block& block = results.block;
  for_own_pieces<T>(results, results.columns, [&](int row, int column) {
    if (row >= block.count) return;
    auto piece = results.piece<T>(row, column);
    piece.add_bias(pass, block.expert, results.left + column);
    piece.write(pass.out.at<T>(block.first + row, 0), results.left + column, pass.out_layout);
  });
}

template <class T>
__device__ __forceinline__ void finish_gate(const LaidOutProduct& pass, const Results& results) {
  constexpr int kWidth = kPieceWidth<T>;
  const ScalarGating gating(pass.gate);
  const Block& block = results.block;
  const bool interleaved = pass.gate.interleaved;
  const int half = results.columns / 2;
  for_own_pieces<T>(results, half, [&](int row, int own) {
    if (row >= block.count) return;
    const int gate = results.left + own;
    GatesAndUps<T> found{results.piece<T>(row, interleaved ? 2 * own : own),
                         results.piece<T>(row, interleaved ? 2 * own + kWidth : half + own)};
    found.first.add_bias(pass, block.expert, interleaved ? 2 * gate : gate);
    found.second.add_bias(pass, block.expert,
                          interleaved ? 2 * gate + kWidth : pass.width() + gate);
    Piece<T> gates, ups;
    found.split(gates, ups, interleaved);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) gating.mark(gates.x[i], ups.x[i]);
    hidden_of(gating, gates, ups)
        .write(pass.out.at<T>(block.first + row, 0), gate, pass.out_layout);
    if (!pass.preactivation) return;
    GatesAndUps<T>::of(gates, ups, interleaved)
        .write(preactivation_of<T>(pass, block.first + row), gate, pass.preactivation_layout,
               interleaved);
  });
}

template <class T>
__device__ __forceinline__ void finish_gate_backward(const LaidOutProduct& pass,
                                                     const Results& results) {
  constexpr int kWidth = kPieceWidth<T>;
  const ScalarGating gating(pass.gate);
  const bool interleaved = pass.gate.interleaved;
  for_own_pieces<T>(results, results.columns, [&](int own_row, int own) {
    const int row = results.block.first + own_row, gate = results.left + own;
    const bool present = own_row < results.block.count && gate < pass.width();
    float dot = 0;
    if (present) {
      Piece<T> gates, ups;
      GatesAndUps<T>::read(preactivation_of<T>(pass, row), gate, pass.preactivation_layout,
                           interleaved)
          .split(gates, ups, interleaved);
      const float weight = load_any(pass.sources.weights, pass.sources.weight_offset(row));
      auto values = results.piece<T>(own_row, own);
      dot = differentiate(gating, gates, ups, values, weight, pass.width() - gate);
      GatesAndUps<T>::of(gates, ups, interleaved)
          .write(pass.out.at<T>(row, 0), gate, pass.out_layout, interleaved);
      if (pass.weighted) values.write(pass.weighted.at<T>(row, 0), gate, pass.weighted_layout);
    }
    dot = wave_sum(dot, kDotSpan / kWidth);
    if (present && gate % kDotSpan == 0)
      static_cast<float*>(pass.dots)[row * ceil_div(pass.width(), kDotSpan) + gate / kDotSpan] =
          dot;
  });
}

/// The whole block calls this. All of a dtype's kernels share it.
template <class T>
__device__ POLYKERN_NOINLINE void finish(const LaidOutProduct& pass, const Results results) {
  if (pass.epilogue == Epilogue::plain) return finish_plain<T>(pass, results);
  if (pass.epilogue == Epilogue::gate) return finish_gate<T>(pass, results);
  finish_gate_backward<T>(pass, results);
}

}  // namespace polykern::experts
