// The chunked delta rule on the CPU: what a chunk's tokens give by themselves, and the GEMMs that
// carry a state or its gradient over them. docs/kda_design.md has the formulas. Γ(j,i) is the
// product of the decays after step j, up to and including step i, and nothing is divided by one.
#pragma once

#include "cpu/micro_gemm.h"
#include "ops/kda/cpu/tokens.h"

namespace polykern::kda {
namespace {

constexpr int kChunk = 16;

/// Some of the value columns of `[K,V]` states in scratch memory. Columns are independent, and
/// have the same bits however they are divided.
template <class R>
struct Columns {
  /// Each part repeats the work that all columns share, so there are only as many as fill threads.
  static int parts_for(const Inputs& in, int64_t tasks, int threads) {
    return greater<int64_t>(
        lesser<int64_t>(in.value_size / 32, threads / greater<int64_t>(tasks, 1)), 1);
  }

  explicit Columns(const Inputs& in, int part = 0, int parts = 1) : keys(in.key_size) {
    const int all = ceil_div(in.value_size, kLanes<R>);
    pitch = (all | 1) * kLanes<R>;  // Odd, so that a column's vectors use every cache set.
    first = all * part / parts * kLanes<R>;
    size = lesser(all * (part + 1) / parts * kLanes<R>, in.value_size) - first;
    vectors = ceil_div(size, kLanes<R>);
  }

  int64_t state_size() const { return keys * pitch; }

  /// Zeros if there is no tensor.
  void read(const Strided<4>& states, int64_t row, int head, R* state) const {
    for (int key = 0; key < keys; ++key) {
      R* const to = state + key * pitch + first;
      states ? read_row(states, states.offset(row, head, key, first), size, to)
             : void(std::memset(to, 0, vectors * sizeof(Vec<R>)));
    }
  }

  void write(const Strided<4>& states, int64_t row, int head, const R* state) const {
    for (int key = 0; states && key < keys; ++key)
      write_row(states, states.offset(row, head, key, first), size, state + key * pitch + first);
  }

  int keys, pitch, first, size, vectors;
};

/// A row for each of a chunk's tokens, and straight after those another for each. They hold only
/// the columns in use.
template <class R>
using TwoRows = Row<R>[2 * kChunk];

template <class R>
struct alignas(64) Chunk {
  using V = Vec<R>;

  Row<R> q[kChunk], k[kChunk], decay[kChunk];
  TwoRows<R> from_start;  // -k Γ(start,i), and then q Γ(start,i).
  Row<R> to_end[kChunk];  // k Γ(j,end).
  Row<R> whole;           // Γ(start,end).
  // What token i's key takes back of token j's write, and what its query reads of it.
  R recall[kChunk][kChunk], reading[kChunk][kChunk];
  R beta[kChunk], beta_slope[kChunk], q_factor[kChunk], k_factor[kChunk];
  int64_t first_step;
  int count;

  /// Carrying a state forward needs no queries.
  void prepare(const TokenReader<R>& reader, int64_t step, bool with_queries, int most = kChunk) {
    const int keys = reader.in.key_size;
    first_step = step;
    count = lesser<int64_t>(most, reader.steps.end - step);
    for (int c = 0; c < keys; c += kLanes<R>) store(whole + c, V{});
    for (int i = 0; i < count; ++i) {
      if (with_queries) q_factor[i] = reader.read_normalised(reader.in.q, step + i, q[i]);
      k_factor[i] = reader.read_normalised(reader.in.k, step + i, k[i]);
      reader.read_decay(step + i, decay[i], whole);
      reader.read_beta(step + i, beta[i], beta_slope[i]);
    }
    const uint32_t number = (step - reader.steps.begin) / kChunk;
    for (int c = 0; c < keys; c += kLanes<R>) {
      store(whole + c, TokenReader<R>::Math::lasting_decay(load(whole + c), number));
      V so_far = splat<V>(1);
      for (int i = 0; i < count; ++i) {
        so_far *= load(decay[i] + c);
        store(from_start[i] + c, -load(k[i] + c) * so_far);
        if (with_queries) store(from_start[count + i] + c, load(q[i] + c) * so_far);
      }
    }
    with_queries ? find_pairs<true>(keys) : find_pairs<false>(keys);
  }

  /// Leaves each token's residual in `rows`, and beta times that in `writes`. With queries, the
  /// second rows get what those read from the state.
  void solve(const TokenReader<R>& reader, const Columns<R>& columns, const R* state, Row<R>* rows,
             Row<R>* writes, bool with_queries) const {
    times_state(from_start, count << with_queries, columns, state, rows);
    for (int i = 0; i < count; ++i) {
      reader.read(reader.in.v, first_step + i, reader.head, columns.first, columns.size, writes[i]);
      add_combination(recall[i], 1, writes, i, columns, rows[i]);
      for (int c = 0; c < columns.size; c += kLanes<R>) {
        const V residual = load(rows[i] + c) + load(writes[i] + c);
        store(rows[i] + c, residual), store(writes[i] + c, residual * beta[i]);
      }
    }
  }

  /// Gives the state after the chunk. `to` may be `from`.
  void advance(const Columns<R>& columns, const Row<R>* writes, const R* from, R* to) const {
    decay_and_add(to_end, writes, count, columns, from, to);
  }

  /// From the gradient of the state after the chunk, it leaves those of v and then of the outputs
  /// in `rows`. Given all columns' residuals, it finds beta's too.
  void solve_back(const TokenReader<R>& reader, const Backward& pass, const Columns<R>& columns,
                  const R* state_grad, Row<R>* rows, const Row<R>* residuals = nullptr,
                  R* beta_grads = nullptr) const {
    times_state(to_end, count, columns, state_grad, rows);
    for (int j = count - 1; j >= 0; --j) {
      R* const out_grad = rows[count + j];
      reader.read(pass.grads.out, first_step + j, reader.head, columns.first, columns.size,
                  out_grad);
      scale_row(out_grad, columns.size, pass.scale);
      add_combination(reading[j] + j, kChunk, rows + count + j, count - j, columns, rows[j]);
      if (j + 1 < count)
        add_combination(recall[j + 1] + j, kChunk, rows + j + 1, count - j - 1, columns, rows[j]);
      if (residuals) beta_grads[j] = dot(rows[j], residuals[j], columns.size);
      scale_row(rows[j], columns.size, beta[j]);
    }
  }

  /// Gives the gradient of the state before the chunk, from the rows of `solve_back`.
  void retreat(const Columns<R>& columns, const Row<R>* rows, const R* from, R* to) const {
    decay_and_add(from_start, rows, 2 * count, columns, from, to);
  }

  /// Adds the sum of `terms` rows, each times its factor, to `sum`.
  POLYKERN_INLINE static void add_combination(const R* factors, int stride, const Row<R>* rows,
                                              int terms, const Columns<R>& columns, R* sum) {
    MicroGemm<R>{factors, 0, stride, rows[0], kPitch<R>, sum, 0, terms, true}.run(1,
                                                                                  columns.vectors);
  }

  POLYKERN_INLINE static void scale_row(R* row, int size, R factor) {
    for (int c = 0; c < size; c += kLanes<R>) store(row + c, load(row + c) * factor);
  }

 private:
  /// Each earlier key is multiplied by one step's decay after another, which ends as `to_end`.
  template <bool WithQueries>
  void find_pairs(int keys) {
    for (int i = 0; i < count; ++i) {
      int j = 0;
      for (; j + 4 <= i; j += 4) decay_and_compare<WithQueries, 4>(keys, i, j);
      for (; j < i; ++j) decay_and_compare<WithQueries, 1>(keys, i, j);
      for (int c = 0; c < keys; c += kLanes<R>) store(to_end[i] + c, load(k[i] + c));
      if (WithQueries) reading[i][i] = dot(q[i], k[i], keys);
    }
  }

  template <bool WithQueries, int Count>
  POLYKERN_INLINE void decay_and_compare(int keys, int i, int first) {
    V with_key[Count] = {}, with_query[Count] = {};
    for (int c = 0; c < keys; c += kLanes<R>) {
      const V step = load(decay[i] + c), key = load(k[i] + c);
      const V query = WithQueries ? load(q[i] + c) : V{};
#pragma GCC unroll 4
      for (int j = 0; j < Count; ++j) {
        const V earlier = load(to_end[first + j] + c) * step;
        store(to_end[first + j] + c, earlier);
        with_key[j] += earlier * key;
        if (WithQueries) with_query[j] += earlier * query;
      }
    }
#pragma GCC unroll 4
    for (int j = 0; j < Count; ++j) {
      recall[i][first + j] = -sum_of_lanes(with_key[j]);
      if (WithQueries) reading[i][first + j] = sum_of_lanes(with_query[j]);
    }
  }

  static void times_state(const Row<R>* left, int rows, const Columns<R>& columns, const R* state,
                          Row<R>* to) {
    MicroGemm<R>{left[0],   kPitch<R>,    1,    state + columns.first, columns.pitch, to[0],
                 kPitch<R>, columns.keys, false}
        .run(rows, columns.vectors);
  }

  void decay_and_add(const Row<R>* keys, const Row<R>* values, int terms, const Columns<R>& columns,
                     const R* from, R* to) const {
    MicroGemm<R>{
        keys[0],       1,     kPitch<R>, values[0], kPitch<R>,           to + columns.first,
        columns.pitch, terms, false,     whole,     from + columns.first}
        .run(columns.keys, columns.vectors);
  }
};

}  // namespace
}  // namespace polykern::kda
