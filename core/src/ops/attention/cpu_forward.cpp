// A task takes one tile of queries through the blocks of keys that it sees. It keeps each row's
// largest score so far, and rescales the row's sums when that grows.
#include "ops/attention/tiles.h"

namespace polykern::attention {
namespace {

template <class R>
struct alignas(64) Scratch {
  KeyBlock<R> keys;
  alignas(64) PerRow<R> q[kAttentionMaxHeadSize], out[kAttentionMaxHeadSize], weights[kKeyBlock];
  PerRow<R> largest, total;
};

/// Turns one vector of rows' scores into weights.
template <class R>
void weigh(const Forward& pass, const QueryTile<R>& tile, int r, Scratch<R>& scratch) {
  using V = Vec<R>;
  const int count = scratch.keys.count;
  const V before = load(scratch.largest + r);
  V largest = before, total{};
  for (int j = 0; j < count; ++j) {
    const V score = load(scratch.weights[j] + r);
    largest = score > largest ? score : largest;
  }
  const V base = largest == -kInfinity<R> ? V{} : largest, shrink = cpu::exp(before - base);
  for (int j = 0; j < count; ++j) {
    const V weight = cpu::exp(load(scratch.weights[j] + r) - base);
    total += weight;
    store(scratch.weights[j] + r, tile.drop(weight, scratch.keys.first + j, r));
  }
  store(scratch.largest + r, largest);
  store(scratch.total + r, load(scratch.total + r) * shrink + total);
  if (!lane_mask(largest != before)) return;
  for (int i = 0; i < pass.value_size; ++i)
    store(scratch.out[i] + r, load(scratch.out[i] + r) * shrink);
}

template <class R>
void attend(const Forward& pass, const Tasks::Task& task, Scratch<R>& scratch) {
  const QueryTile<R> tile(pass, task.at, task.key_head, task.part);
  KeyBlock<R>& keys = scratch.keys;
  tile.read(pass.q, pass.size, scratch.q);
  std::memset(scratch.out, 0, pass.value_size * sizeof(PerRow<R>));
  for (int r = 0; r < kTileRows<R>; ++r) scratch.largest[r] = -kInfinity<R>, scratch.total[r] = 0;

  for (int64_t key = tile.seen_by_any.begin; key < tile.seen_by_any.end; key += keys.count) {
    keys.read(pass, task.at, task.key_head, key, tile.seen_by_any.end);
    tile.score(keys, scratch.q, scratch.weights);
    for (int i = 0; i < tile.vectors; ++i) weigh(pass, tile, i * kLanes<R>, scratch);
    tile.add_weighted(keys.v, keys.count, pass.value_size, scratch.weights, scratch.out);
  }

  PerRow<R> factors;
  for (int r = 0; r < tile.rows; ++r) {
    const bool empty = scratch.total[r] == 0;
    const double log_total = __builtin_log(scratch.total[r]), largest = scratch.largest[r];
    const R lse = tile.statistic(pass.lse, r) = largest + log_total;
    if (pass.lse_rest) tile.statistic(pass.lse_rest, r) = empty ? 0 : (largest - lse) + log_total;
    factors[r] = empty ? 0 : 1 / scratch.total[r];
  }
  tile.write(pass.out, pass.value_size, scratch.out, factors);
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
    const int workers = threads_for_pass(context, pass);
    const Tasks tasks(pass, workspace);
    auto* scratch = workspace.take<Scratch<R>>(workers);
    if (workspace.counting()) return;

    append(pass, pass.k, pass.new_k, pass.size);
    append(pass, pass.v, pass.new_v, pass.value_size);
    zero_tail(pass.query_sequences, pass.out, pass.heads, pass.value_size);
    zero_statistics<R>(pass, pass.lse);
    zero_statistics<R>(pass, pass.lse_rest);
    tasks.run(
        context, workers, [&](const Place& at) { return QueryTile<R>::count(pass, at); },
        [&](int64_t worker, const Tasks::Task& task) { attend(pass, task, scratch[worker]); });
  });
}

template void forward_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
