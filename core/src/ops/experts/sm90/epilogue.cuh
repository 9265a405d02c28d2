// The gated activation and its derivative, as the epilogue's warps of the Hopper GEMM run them. Each
// takes every third row of the tile, and looks those rows up before the results are ready.
#pragma once

#include "math/reductions.cuh"
#include "ops/experts/gpu/pieces.cuh"
#include "ops/experts/sm90/grouped_gemm.cuh"

namespace polykern::experts {

struct alignas(16) RowFacts {
  void* preactivation;
  float weight;
};

#if POLYKERN_HOPPER

template <class T>
using TileResults = Panels<T, kTileRows, kTileColumns>;

/// Calls `body` with a gating whose activation is a constant, so that its elements overlap.
template <class Body>
__device__ __forceinline__ void with_gating(Gate gate, const Body& body) {
  using enum Activation;
  math::with_activation<silu, gelu_tanh, gelu, relu, sigmoid>(gate.activation, [&](auto constant) {
    gate.activation = constant;
    body(ScalarGating(gate));
  });
}

/// Fills in the facts of this warp's rows, and calls `body` with each.
template <class T, class Body>
__device__ __forceinline__ void look_up_rows(const Product& pass, const Job& job, RowFacts* facts,
                                             const Body& body) {
  const Sources& sources = pass.sources;
  sync_wave();
  for (int row = kEpilogueWarps * tile_lane() + epilogue_warp(); row < job.count;
       row += kEpilogueThreads) {
    const int token = sources.tokens[job.first + row], choice = sources.choices[job.first + row];
    T* const kept = pass.preactivation.at<T>(token, choice, 0);
    body(kept);
    facts[row] = {kept, load_any(sources.weights, sources.weights.offset(token, choice))};
  }
  sync_wave();
}

/// Where the two pieces lie that hold 8 gates from `gate` on and their ups, in a row of `width`.
struct PiecePair {
  int first, second;

  __device__ __forceinline__ PiecePair(int gate, int width, bool interleaved)
      : first(interleaved ? 2 * gate : gate), second(first + (interleaved ? 8 : width)) {}
};

template <class T>
__device__ __forceinline__ uint4& words_at(T* elements) {
  return *reinterpret_cast<uint4*>(elements);
}

template <class T, class Wait>
__device__ __forceinline__ void finish_gate(const Product& pass, const Job& job,
                                            TileResults<T>& results, RowFacts* facts, const Wait& wait) {
  constexpr int kGates = kTileColumns / 2;
  const bool interleaved = pass.gate.interleaved;
  const int own = tile_lane() % 16 * 8, gate = job.column * kGates + own, width = pass.width();
  const PiecePair from(own, kGates, interleaved), to(gate, width, interleaved);
  if (pass.preactivation) look_up_rows<T>(pass, job, facts, [](T*) {});
  const int top = epilogue_warp() + tile_lane() / 16 * kEpilogueWarps;
  wait();
  if (gate >= width) return;
  with_gating(pass.gate, [&](const ScalarGating& gating) {
#pragma unroll 1
    for (int row = top; row < job.count; row += 2 * kEpilogueWarps) {
      const uint4 first = words_at(piece_of(results, row, from.first));
      const uint4 second = words_at(piece_of(results, row, from.second));
      if (pass.preactivation) {
        T* const kept_row = static_cast<T*>(facts[row].preactivation);
        store_streaming(&words_at(kept_row + to.first), first);
        store_streaming(&words_at(kept_row + to.second), second);
      }
      Piece<T> gates, ups;
      GatesAndUps<T>{Piece<T>::of(first), Piece<T>::of(second)}.split(gates, ups, interleaved);
      words_at(pass.out.at<T>(job.first + row, 0) + gate) = hidden_of(gating, gates, ups).packed();
    }
  });
}

template <class T, class Wait>
__device__ __forceinline__ void finish_gate_backward(const Product& pass, const Job& job,
                                                     TileResults<T>& results, RowFacts* facts, const Wait& wait) {
  const bool interleaved = pass.gate.interleaved;
  const int width = pass.width(), left = job.column * kTileColumns, own = tile_lane() * 8;
  // Lanes past the last gate repeat the last piece, and write nothing.
  const bool present = left + own < width;
  const int gate = lesser(left + own, width - 8), top = epilogue_warp();
  const PiecePair at(gate, width, interleaved);

  look_up_rows<T>(pass, job, facts, [&](const T* kept) {
    const int count = lesser(width - left, kTileColumns);
    const T* const first = kept + (interleaved ? 2 * left : left);
    prefetch_bulk(first, count * sizeof(T));
    prefetch_bulk(first + (interleaved ? count : width), count * sizeof(T));
  });
  struct Loaded {
    uint4 first, second;
  };
  const auto load = [&](int row) {
    if (row >= job.count) return Loaded{};
    T* const kept = static_cast<T*>(facts[row].preactivation);
    return Loaded{load_streaming(&words_at(kept + at.first)),
                  load_streaming(&words_at(kept + at.second))};
  };
  Loaded next = load(top);
  wait();
  with_gating(pass.gate, [&](const ScalarGating& gating) {
#pragma unroll 1
    for (int own_row = top; own_row < job.count; own_row += kEpilogueWarps) {
      const int row = job.first + own_row;
      Piece<T> gates, ups;
      GatesAndUps<T>{Piece<T>::of(next.first), Piece<T>::of(next.second)}.split(gates, ups,
                                                                                interleaved);
      next = load(own_row + kEpilogueWarps);
      auto values = Piece<T>::of(words_at(piece_of(results, own_row, own)));
      float dot = differentiate(gating, gates, ups, values, facts[own_row].weight);
      dot = wave_sum(present ? dot : 0, kDotSpan / 8);
      if (!present) continue;
      const auto grads = GatesAndUps<T>::of(gates, ups, interleaved);
      words_at(pass.out.at<T>(row, 0) + at.first) = grads.first.packed();
      words_at(pass.out.at<T>(row, 0) + at.second) = grads.second.packed();
      if (pass.weighted) words_at(pass.weighted.at<T>(row, 0) + gate) = values.packed();
      if (gate % kDotSpan == 0) store_dot(pass, row, gate, dot);
    }
  });
}

#endif

}  // namespace polykern::experts
