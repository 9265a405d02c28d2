// The epilogues of the Hopper GEMM: a copy, the gated activation, and its derivative. Each warp
// takes every third row of the tile, and looks those rows up before the results are ready.
#pragma once

#include "math/reductions.cuh"
#include "ops/experts/gpu/pieces.cuh"
#include "ops/experts/sm90/grouped_gemm.cuh"

namespace polykern::experts {

template <class T>
using TileResults = Panels<T, kTileRows, kTileColumns>;

struct alignas(16) RowFacts {
  void* preactivation;
  float weight;
};

#if POLYKERN_HOPPER

/// Calls `body(gating, interleaved, rows)`. The activation is a constant, and so are all options of
/// the usual gate. `rows` is how many to take at once, which keeps the rarer gates' code small.
template <class Body>
__device__ __forceinline__ void with_gating(Gate gate, const Body& body) {
  using enum Activation;
  if (gate.activation == silu && !gate.interleaved && gate.alpha == 1 && gate.up_offset == 0 &&
      isinf(gate.limit)) {
    return body(ScalarGating({silu, false, 1, -0.0, INFINITY}), false,
                std::integral_constant<int, 4>{});
  }
  math::with_activation<silu, gelu_tanh, gelu, relu, sigmoid>(gate.activation, [&](auto constant) {
    gate.activation = constant;
    body(ScalarGating(gate), gate.interleaved, std::integral_constant<int, 1>{});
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

template <class T>
__device__ __forceinline__ void finish_plain(const Product& pass, const Job& job,
                                             TileResults<T>& results) {
  const int own = tile_lane() * 8, column = job.column * kTileColumns + own, top = epilogue_warp();
  if (column >= pass.columns()) return;
  T* to = pass.out.at<T>(job.first + top, column);
#pragma unroll 8
  for (int row = top; row < job.count; row += kEpilogueWarps) {
    words_at(to) = words_at(results.at(row, own));
    to += kEpilogueWarps * pass.out.strides[0];
  }
}

template <class T, class Wait>
__device__ __forceinline__ void finish_gate(const Product& pass, const Job& job,
                                            TileResults<T>& results, RowFacts* facts,
                                            const Wait& wait) {
  constexpr int kGates = kTileColumns / 2;
  const bool interleaved = pass.gate.interleaved;
  const int own = tile_lane() % 16 * 8, gate = job.column * kGates + own, width = pass.width();
  const PiecePair from(own, kGates, interleaved), to(gate, width, interleaved);
  if (pass.preactivation) look_up_rows<T>(pass, job, facts, [](T*) {});
  const int top = epilogue_warp() + tile_lane() / 16 * kEpilogueWarps;
  wait();
  if (gate >= width) return;
  T* const hidden = pass.out.at<T>(job.first, 0) + gate;
  with_gating(pass.gate, [&](const ScalarGating& gating, bool interleaved, auto) {
#pragma unroll 1
    for (int row = top; row < job.count; row += 2 * kEpilogueWarps) {
      const uint4 first = words_at(results.at(row, from.first));
      const uint4 second = words_at(results.at(row, from.second));
      if (pass.preactivation) {
        T* const kept = static_cast<T*>(facts[row].preactivation);
        store_streaming(&words_at(kept + to.first), first);
        store_streaming(&words_at(kept + to.second), second);
      }
      Piece<T> gates, ups;
      GatesAndUps<T>{Piece<T>::of(first), Piece<T>::of(second)}.split(gates, ups, interleaved);
      words_at(hidden + int64_t{row} * width) = hidden_of(gating, gates, ups).packed();
    }
  });
}

template <class T, class Wait>
__device__ __forceinline__ void finish_gate_backward(const Product& pass, const Job& job,
                                                     TileResults<T>& results, RowFacts* facts,
                                                     const Wait& wait) {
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
  const int spans = (width + kDotSpan - 1) / kDotSpan;
  T* const grads = pass.out.at<T>(job.first, 0);
  T* const weighted = pass.weighted.at<T>(job.first, 0) + gate;
  float* const dots = static_cast<float*>(pass.dots) + int64_t{job.first} * spans + gate / kDotSpan;
  wait();
  if (top >= job.count) return;
  with_gating(pass.gate, [&](const ScalarGating& gating, bool interleaved, auto rows) {
    constexpr int kRows = rows(), kAhead = kRows * kEpilogueWarps;
    uint4 loaded[kRows][2];
    const auto load = [&](int i, int row) {
      T* const kept = static_cast<T*>(facts[row < job.count ? row : top].preactivation);
      loaded[i][0] = load_streaming(&words_at(kept + at.first));
      loaded[i][1] = load_streaming(&words_at(kept + at.second));
    };
#pragma unroll
    for (int i = 0; i < kRows; ++i) load(i, top + i * kEpilogueWarps);
#pragma unroll 1
    for (int first = top; first < job.count; first += kAhead) {
      uint4 found[kRows][3];
      float dot[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int next = first + i * kEpilogueWarps, row = next < job.count ? next : top;
        Piece<T> gates, ups, values = Piece<T>::of(words_at(results.at(row, own)));
        GatesAndUps<T>{Piece<T>::of(loaded[i][0]), Piece<T>::of(loaded[i][1])}.split(gates, ups,
                                                                                     interleaved);
        load(i, next + kAhead);
        dot[i] = differentiate(gating, gates, ups, values, facts[row].weight);
        const auto both = GatesAndUps<T>::of(gates, ups, interleaved);
        found[i][0] = both.first.packed(), found[i][1] = both.second.packed();
        found[i][2] = values.packed();
      }
#pragma unroll
      for (float& sum : dot) sum = wave_sum(present ? sum : 0, kDotSpan / 8);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = first + i * kEpilogueWarps;
        if (!present || row >= job.count) break;
        store_streaming(&words_at(grads + int64_t{2 * row} * width + at.first), found[i][0]);
        store_streaming(&words_at(grads + int64_t{2 * row} * width + at.second), found[i][1]);
        if (pass.weighted) store_streaming(&words_at(weighted + int64_t{row} * width), found[i][2]);
        if (gate % kDotSpan == 0) dots[row * spans] = dot[i];
      }
    }
  });
}

#endif

}  // namespace polykern::experts
