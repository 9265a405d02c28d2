// FlashAttention's forward pass. A task takes one band of queries through the blocks of keys that
// it sees. It keeps each row's largest score so far, and rescales the row's accumulators when that
// grows.
#include "ops/attention/cpu/bands.h"

namespace polykern::attention {
namespace {

template <class Products, class R = typename Products::Real>
struct alignas(64) Scratch {
  KeyBlock<Products> block;
  PerRow<R> weights[kKeyBlock];
};

template <class Products, class R = typename Products::Real>
struct alignas(64) TileState : RunningSoftmax<R> {
  typename Products::Columns q;
  PerRow<R> out[kAttentionMaxHeadSize];
};

template <class Products, class R>
void finish(const Forward& pass, const QueryTile<R>& tile, const TileState<Products>& state) {
  PerRow<R> factors;
  for (int r = 0; r < tile.rows; ++r)
    factors[r] = tile.close(pass, r, state.largest[r], state.total[r]);
  tile.write(pass.out, pass.value_size, state.out, factors);
}

template <class Products, class R = typename Products::Real>
void attend(const Forward& pass, const Band<Products>& band, Span all_keys,
            Scratch<Products>& scratch, TileState<Products>* states) {
  [[maybe_unused]] const typename Products::Scope scope;
  for (int i = 0; i < band.size; ++i) {
    TileState<Products>& state = states[i];
    state.q.read(band[i], pass.q, pass.size);
    std::memset(state.out, 0, pass.value_size * sizeof(PerRow<R>));
    state.reset();
  }
  band.sweep(all_keys, scratch.block, false, [&](int i, Keys keys) {
    const QueryTile<R>& tile = band[i];
    TileState<Products>& state = states[i];
    scratch.block.k.multiply(tile, keys, state.q, scratch.weights);
    tile.make_scores(keys, scratch.weights);
    for (int r = 0; r < tile.rows; r += kLanes<R>) {
      const Vec<R> rescale = state.update(tile, keys, r, scratch.weights);
      if (!lane_mask(rescale != 1)) continue;
      for (int c = 0, size = pass.value_size; c < size; ++c)
        store(state.out[c] + r, load(state.out[c] + r) * rescale);
    }
    scratch.block.v.add_weighted(tile, keys, scratch.weights, state.out);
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
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  if (!workspace.counting()) {
    append(pass, pass.k, pass.new_k, pass.size);
    append(pass, pass.v, pass.new_v, pass.value_size);
  }
  if (has_few_gqa_rows(pass)) return forward_split_cpu<kIsa>(pass, context, workspace);
  with_products(pass, [&]<class Products>(Products) {
    using R = typename Products::Real;
    const int workers = threads_for_pass(context, pass),
              height = Band<Products>::height_for(pass, workers);
    const Tasks tasks(pass, workspace);
    auto* scratch = workspace.take<Scratch<Products>>(workers);
    auto* states = workspace.take<TileState<Products>>(workers * height);
    if (workspace.counting()) return;

    zero_padding(context, pass.query_sequences, pass.out, pass.heads, pass.value_size);
    zero_statistics<R>(pass, pass.lse);
    zero_statistics<R>(pass, pass.lse_rest);
    tasks.run(
        context, workers, [&](const Place& at) { return Band<Products>::count(pass, at, height); },
        [&](int64_t worker, const Tasks::Task& task) {
          const Band<Products> band(pass, task.at, task.key_head, height, task.part);
          attend(pass, band, {0, task.at.keys}, scratch[worker], states + worker * height);
        });
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
