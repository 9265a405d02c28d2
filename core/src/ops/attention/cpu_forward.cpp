// A task takes one band of queries through the blocks of keys that it sees. It keeps each row's
// largest score so far, and rescales the row's sums when that grows.
#include "ops/attention/bands.h"

namespace polykern::attention {
namespace {

template <class R>
struct alignas(64) Scratch {
  KeyBlock<R> block;
  PerRow<R> weights[kKeyBlock];
};

template <class R>
struct alignas(64) TileState {
  PerRow<R> q[kAttentionMaxHeadSize], out[kAttentionMaxHeadSize], largest, total;
};

/// Turns one vector of rows' scores into weights.
template <class R>
void weigh(const Forward& pass, const QueryTile<R>& tile, const Keys<R>& keys, int r,
           PerRow<R>* weights, TileState<R>& state) {
  using V = Vec<R>;
  const int count = keys.count;
  const V before = load(state.largest + r);
  V largest = before, total{};
  for (int j = 0; j < count; ++j) {
    const V score = load(weights[j] + r);
    largest = score > largest ? score : largest;
  }
  const V base = largest == -kInfinity<R> ? V{} : largest, shrink = cpu::exp(before - base);
  for (int j = 0; j < count; ++j) {
    const V weight = cpu::exp(load(weights[j] + r) - base);
    total += weight;
    store(weights[j] + r, tile.drop(weight, keys.first + j, r));
  }
  store(state.largest + r, largest);
  store(state.total + r, load(state.total + r) * shrink + total);
  if (!lane_mask(largest != before)) return;
  for (int i = 0; i < pass.value_size; ++i)
    store(state.out[i] + r, load(state.out[i] + r) * shrink);
}

template <class R>
void finish(const Forward& pass, const QueryTile<R>& tile, const TileState<R>& state) {
  PerRow<R> factors;
  for (int r = 0; r < tile.rows; ++r) {
    const bool empty = state.total[r] == 0;
    const double log_total = __builtin_log(state.total[r]), largest = state.largest[r];
    const R lse = tile.statistic(pass.lse, r) = largest + log_total;
    if (pass.lse_rest) tile.statistic(pass.lse_rest, r) = empty ? 0 : (largest - lse) + log_total;
    factors[r] = empty ? 0 : 1 / state.total[r];
  }
  tile.write(pass.out, pass.value_size, state.out, factors);
}

template <class R>
void attend(const Forward& pass, const Band<R>& band, Span all_keys, Scratch<R>& scratch,
            TileState<R>* states) {
  for (int i = 0; i < band.size; ++i) {
    TileState<R>& state = states[i];
    band[i].read(pass.q, pass.size, state.q);
    std::memset(state.out, 0, pass.value_size * sizeof(PerRow<R>));
    for (int r = 0; r < kTileRows<R>; ++r) state.largest[r] = -kInfinity<R>, state.total[r] = 0;
  }
  band.sweep(all_keys, scratch.block, [&](int i, const Keys<R>& keys) {
    const QueryTile<R>& tile = band[i];
    tile.score(keys, states[i].q, scratch.weights);
    for (int r = 0; r < tile.rows; r += kLanes<R>)
      weigh(pass, tile, keys, r, scratch.weights, states[i]);
    tile.add_weighted(keys.v, keys.count, pass.value_size, scratch.weights, states[i].out);
  });
  for (int i = 0; i < band.size; ++i) finish(pass, band[i], states[i]);
}

void append(const Forward& pass, const Strided<4>& cache, const Strided<4>& added, int size) {
  if (!added) return;
  with_float_type(cache.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < pass.query_sequences.rows; ++row) {
      const Place at = pass.place(row);
      for (int64_t i = 0; i < pass.appended * pass.key_heads; ++i) {
        const int64_t step = i / pass.key_heads, head = i % pass.key_heads;
        T* to = static_cast<T*>(cache.data) +
                pass.key_offset(cache, at, at.keys - pass.appended + step, head);
        copy(added.at<T>(row, step, head, 0), added.inner_stride(), to, cache.inner_stride(), size);
      }
    }
  });
}

template <class R>
void zero_statistics(const Forward& pass, const Strided<3>& tensor) {
  const Sequences& sequences = pass.query_sequences;
  if (!sequences.packed() || !tensor) return;
  for (int64_t step = sequences.offsets.integer(sequences.count); step < sequences.length; ++step) {
    for (int64_t head = 0; head < pass.heads; ++head) *tensor.at<R>(0, head, step) = 0;
  }
}

}  // namespace

template <Isa>
void forward_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    const int workers = threads_for_pass(context, pass),
              height = Band<R>::height_for(pass, workers);
    const Tasks tasks(pass, workspace);
    auto* scratch = workspace.take<Scratch<R>>(workers);
    auto* states = workspace.take<TileState<R>>(workers * height);
    if (workspace.counting()) return;

    append(pass, pass.k, pass.new_k, pass.size);
    append(pass, pass.v, pass.new_v, pass.value_size);
    zero_tail(pass.query_sequences, pass.out, pass.heads, pass.value_size);
    zero_statistics<R>(pass, pass.lse);
    zero_statistics<R>(pass, pass.lse_rest);
    tasks.run(
        context, workers, [&](const Place& at) { return Band<R>::count(pass, at, height); },
        [&](int64_t worker, const Tasks::Task& task) {
          const Band<R> band(pass, task.at, task.key_head, height, task.part);
          attend(pass, band, {0, task.at.keys}, scratch[worker], states + worker * height);
        });
  });
}

template void forward_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
