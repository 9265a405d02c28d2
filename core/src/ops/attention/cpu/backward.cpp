// FlashAttention's backward pass. Each pair of a query tile and a key block adds to dq, dk and dv.
// With enough heads, a task takes all of one key head's pairs. Otherwise one set of tasks takes a
// band each for dq, and another a range of keys each for dk and dv. Both ways add in the same
// order, so threads change no bits. The gradients of the sinks and the mask have passes of their
// own.
#include "math/reductions.h"
#include "ops/attention/cpu/bands.h"
#include "runtime/no_memory.h"

namespace polykern::attention {
namespace {

constexpr int kKeyRange = 4 * kKeyBlock;

template <class Products, class R = typename Products::Real>
struct alignas(64) Scratch {
  KeyBlock<Products> block;
  PerRow<R> weights[kKeyBlock], grad_scores[kKeyBlock], cap_slopes[kKeyBlock];
};

template <class Products, class R = typename Products::Real>
struct alignas(64) TileState {
  typename Products::Columns q, grad_out;
  typename Products::Rows plain_q, plain_grad_out;
  PerRow<R> grad_q[kAttentionMaxHeadSize];
  /// `mean_pull` is the weighted mean of the weights' gradients, less that of lse.
  PerRow<R> lse, lse_rest, mean_pull;
};

template <class Products>
class HeadBackward {
  using R = typename Products::Real;
  using V = Vec<R>;

 public:
  HeadBackward(const Backward& pass, const Tasks::Task& task, int height,
               Scratch<Products>& scratch, TileState<Products>* states)
      : pass_(pass),
        at_(task.at),
        head_(task.key_head),
        height_(height),
        scratch_(scratch),
        states_(states) {}

  void run_for_queries(int64_t band) const { take(band, {0, at_.keys}, true, nullptr); }

  /// `acc` has room for the gradients of these keys and values.
  void run_for_keys(Span keys, bool with_queries, R* acc) const {
    std::memset(acc, 0, (keys.end - keys.begin) * sums_pitch(pass_) * sizeof(R));
    for (int64_t band = 0; band < Band<Products>::count(pass_, at_, height_); ++band)
      take(band, keys, with_queries, acc);
    for (int64_t key = keys.begin; key < keys.end; ++key, acc += sums_pitch(pass_)) {
      write_row(pass_.grad_k, pass_.key_offset(pass_.grad_k, at_, key, head_), pass_.size, acc);
      write_row(pass_.grad_v, pass_.key_offset(pass_.grad_v, at_, key, head_), pass_.value_size,
                acc + pitch_for(pass_.size));
    }
  }

  /// Adds the gradients of these keys' scores to `sums`, which has the mask's shape.
  void run_for_mask(Span range, const Strided<4>& sums) const {
    for (int64_t index = 0; index < Band<Products>::count(pass_, at_, height_); ++index) {
      const Band<Products> band(pass_, at_, head_, height_, index);
      sweep(band, range, false, 1, false, [&](int i, Keys keys) {
        const QueryTile<R>& tile = band[i];
        for (int r = 0; r < tile.rows; ++r) {
          R* to = sums.at<R>(at_.row, tile.head_of(r), tile.query_of(r), keys.first);
          for (int j = 0; j < keys.count; ++j)
            to[j * sums.inner_stride()] += scratch_.grad_scores[j][r];
        }
      });
    }
  }

  static int64_t sums_pitch(const Inputs& in) {
    return pitch_for(in.size) + pitch_for(in.value_size);
  }

 private:
  /// Calls `body(i, keys)` with the weights, and the scores' gradients times `scale`, in the
  /// scratch.
  template <class Body>
  void sweep(const Band<Products>& band, Span range, bool reads_all, R scale, bool capped,
             const Body& body) const {
    [[maybe_unused]] const typename Products::Scope scope;
    for (int i = 0; i < band.size; ++i) {
      const Span seen = overlap(range, band[i].seen_by_any);
      if (seen.begin < seen.end || reads_all) read(band[i], states_[i]);
    }
    band.sweep(range, scratch_.block, true, [&](int i, Keys keys) {
      const QueryTile<R>& tile = band[i];
      score(tile, states_[i], keys);
      scratch_.block.v.multiply(tile, keys, states_[i].grad_out, scratch_.grad_scores);
      for (int r = 0; r < tile.rows; r += kLanes<R>)
        pass_softmax(tile, states_[i], keys, r, scale, capped);
      body(i, keys);
    });
  }

  void take(int64_t index, Span range, bool with_queries, R* acc) const {
    const Band<Products> band(pass_, at_, head_, height_, index);
    const bool capped = R(pass_.softcap) != 0;
    sweep(band, range, with_queries, pass_.scale, capped, [&](int i, Keys keys) {
      const QueryTile<R>& tile = band[i];
      TileState<Products>& state = states_[i];
      if (with_queries)
        scratch_.block.k.add_weighted(tile, keys, scratch_.grad_scores, state.grad_q);
      if (!acc) return;
      const int64_t pitch = sums_pitch(pass_);
      R* first = acc + (keys.first - range.begin) * pitch;
      state.plain_q.add_weighted(tile, keys.count, scratch_.grad_scores, pass_.size, first, pitch);
      state.plain_grad_out.add_weighted(tile, keys.count, scratch_.weights, pass_.value_size,
                                        first + pitch_for(pass_.size), pitch);
    });
    PerRow<R> ones;
    for (R& one : ones) one = 1;
    for (int i = 0; i < band.size && with_queries; ++i)
      band[i].write(pass_.grad_q, pass_.size, states_[i].grad_q, ones);
  }

  void read(const QueryTile<R>& tile, TileState<Products>& state) const {
    state.q.read(tile, pass_.q, pass_.size);
    state.plain_q.read(tile, pass_.q, pass_.size);
    state.grad_out.read(tile, pass_.grad_out, pass_.value_size);
    state.plain_grad_out.read(tile, pass_.grad_out, pass_.value_size);
    std::memset(state.grad_q, 0, pass_.size * sizeof(PerRow<R>));
    R out[kMostPitch], grad[kMostPitch];
    for (int r = 0; r < tile.vectors * kLanes<R>; ++r) {
      read_row(pass_.out, tile.offset(pass_.out, r), pass_.value_size, out);
      read_row(pass_.grad_out, tile.offset(pass_.grad_out, r), pass_.value_size, grad);
      const R lse = tile.statistic(pass_.lse, r);
      const bool empty = lse == -kInfinity<R>;
      const R by_lse = pass_.grad_lse && !empty ? tile.statistic(pass_.grad_lse, r) : 0;
      state.lse[r] = empty ? 0 : lse;
      state.lse_rest[r] = tile.statistic(pass_.lse_rest, r);
      state.mean_pull[r] = dot(out, grad, pass_.value_size) - by_lse;
    }
  }

  /// As the forward pass did, to the bit: lse must cancel the largest score, however large.
  void score(const QueryTile<R>& tile, const TileState<Products>& state, Keys keys) const {
    const auto& block = scratch_.block.k;
    if (!has_few_gqa_rows(pass_)) {
      block.multiply(tile, keys, state.q, scratch_.weights);
    } else if constexpr (std::is_same_v<Products, InFloats<R>>) {
      for (int j = 0; j < keys.count; ++j)
        multiply_gqa_rows(state.plain_q.values, tile.rows, pass_.size, block.row(keys.first + j),
                          scratch_.weights[j]);
    }
    tile.make_scores(keys, scratch_.weights, scratch_.cap_slopes);
  }

  /// Turns scores into weights, and the weights' gradients into those of the scores, times `scale`
  /// and the slope of any cap.
  void pass_softmax(const QueryTile<R>& tile, const TileState<Products>& state, Keys keys, int r,
                    R scale, bool capped) const {
    const V lse = load(state.lse + r), rest = load(state.lse_rest + r),
            mean = load(state.mean_pull + r);
    const int count = keys.count;
    for (int j = 0; j < count; ++j) {
      const int64_t key = keys.first + j;
      const V weight = cpu::exp((load(scratch_.weights[j] + r) - lse) - rest);
      const V grad =
          (tile.drop(load(scratch_.grad_scores[j] + r), key, r) - mean) * (weight * scale);
      store(scratch_.grad_scores[j] + r, capped ? grad * load(scratch_.cap_slopes[j] + r) : grad);
      store(scratch_.weights[j] + r, tile.drop(weight, key, r));
    }
  }

  const Backward& pass_;
  const Place at_;
  const int64_t head_;
  const int height_;
  Scratch<Products>& scratch_;
  TileState<Products>* states_;
};

/// A task takes a part of the mask that no other one adds to, through all that it is added to.
template <class Products, class R>
void find_mask_gradients(const Backward& pass, const Context& context, int workers, int height,
                         Scratch<Products>* scratch, TileState<Products>* states, R* acc) {
  const int64_t* const shape = pass.mask_shape;
  const int64_t rows = shape[0], heads = shape[1], queries = shape[2], keys = shape[3];
  const int64_t elements = pass.mask_elements(), key_heads = heads == 1 ? 1 : pass.key_heads,
                ranges = ceil_div(keys, kKeyRange);
  const Strided<4> sums = TensorView(acc, kRealDType<R>, {rows, heads, queries, keys});
  const auto covered = [](int64_t size, int64_t own, int64_t all) {
    return size == 1 ? Span{0, all} : Span{own, own + 1};
  };
  std::memset(acc, 0, elements * sizeof(R));
  for_each_task(context, workers, rows * key_heads * ranges, [&](int64_t worker, int64_t task) {
    const int64_t first = task % ranges * kKeyRange;
    const Span own_rows = covered(rows, task / ranges / key_heads, pass.query_sequences.rows),
               own_heads = covered(heads, task / ranges % key_heads, pass.key_heads),
               own_keys{first, keys == 1 ? pass.key_sequences.length : first + kKeyRange};
    for (int64_t row = own_rows.begin; row < own_rows.end; ++row) {
      for (int64_t head = own_heads.begin; head < own_heads.end; ++head) {
        // The height would change the order of a sum over keys.
        HeadBackward<Products>(pass, {pass.place(row), head}, keys == 1 ? 1 : height,
                               scratch[worker], states + worker * height)
            .run_for_mask(own_keys, sums);
      }
    }
  });
  constexpr int kRun = 1 << 16;
  for_each_task(context, workers, ceil_div(elements, kRun), [&](int64_t, int64_t run) {
    write_row(pass.grad_mask, run * kRun, lesser<int64_t>(kRun, elements - run * kRun),
              acc + run * kRun);
  });
}

/// A task takes a head.
template <class R>
void find_sink_gradients(const Backward& pass, const Context& context, int workers) {
  for_each_task(context, workers, pass.heads, [&](int64_t, int64_t head) {
    const R sink = load_one(pass.sinks, pass.sinks.offset(head));
    double sum = 0;
    for (int64_t n = 0; n < pass.query_sequences.count && sink != -kInfinity<R>; ++n) {
      const Place at = pass.place(n);
      for (int64_t step = at.first_query; step < at.first_query + at.queries; ++step) {
        const auto statistic = [&](const Strided<3>& x) { return *x.at<R>(at.row, head, step); };
        R out[kMostPitch], grad[kMostPitch];
        read_row(pass.out, pass.out.offset(at.row, step, head, 0), pass.value_size, out);
        read_row(pass.grad_out, pass.grad_out.offset(at.row, step, head, 0), pass.value_size, grad);
        sum += __builtin_exp((sink - statistic(pass.lse)) - statistic(pass.lse_rest)) *
               ((pass.grad_lse ? statistic(pass.grad_lse) : 0) - dot(out, grad, pass.value_size));
      }
    }
    store_one(pass.grad_sinks, pass.grad_sinks.offset(head), sum);
  });
}

}  // namespace

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  with_products(pass, [&]<class Products>(Products) {
    using R = typename Products::Real;
    using Head = HeadBackward<Products>;
    const int workers = threads_for_pass(context, pass),
              height = Band<Products>::height_for(pass, workers);
    const bool known = has_known_lengths(pass.key_sequences);
    int64_t longest = known ? 0 : greater<int64_t>(pass.key_sequences.length, kKeyRange);
    double work = 0, most_work = 0;
    for (int64_t sequence = 0; known && sequence < pass.query_sequences.count; ++sequence) {
      const Place at = pass.place(sequence);
      longest = greater(longest, at.keys);
      work += 1.0 * at.queries * at.keys * pass.key_heads;
      most_work = greater(most_work, 1.0 * at.queries * at.keys);
    }
    // Splitting takes seven GEMMs for a pair, where whole heads take five.
    const bool whole_heads = 5 * most_work * workers <= 7 * work;
    const int64_t sums_size = (whole_heads ? longest : kKeyRange) * Head::sums_pitch(pass);
    const Tasks tasks(pass, workspace);
    auto* scratch = workspace.take<Scratch<Products>>(workers);
    auto* states = workspace.take<TileState<Products>>(workers * height);
    R* acc = workspace.take<R>(workers * sums_size);
    R* mask_acc = workspace.take<R>(ceil_div(pass.mask_elements(), kLanes<R>) * kLanes<R>);
    if (workspace.counting()) return;

    if (pass.grad_sinks) find_sink_gradients<R>(pass, context, workers);
    if (pass.grad_mask)
      find_mask_gradients(pass, context, workers, height, scratch, states, mask_acc);
    zero_padding(context, pass.query_sequences, pass.grad_q, pass.heads, pass.size);
    zero_padding(context, pass.key_sequences, pass.grad_k, pass.key_heads, pass.size);
    zero_padding(context, pass.key_sequences, pass.grad_v, pass.key_heads, pass.value_size);
    const auto ranges = [](const Place& at) { return ceil_div(at.keys, kKeyRange); };
    const auto parts = [&](const Place& at) {
      return whole_heads ? 1 : ranges(at) + Band<Products>::count(pass, at, height);
    };
    tasks.run(context, workers, parts, [&](int64_t worker, const Tasks::Task& task) {
      const Head head(pass, task, height, scratch[worker], states + worker * height);
      R* own = acc + worker * sums_size;
      if (whole_heads) return head.run_for_keys({0, task.at.keys}, true, own);
      const int64_t bands = Band<Products>::count(pass, task.at, height);
      if (task.part < bands) return head.run_for_queries(task.part);
      // The first keys, which causal rows see most, are handed out first.
      const int64_t first = (bands + ranges(task.at) - 1 - task.part) * kKeyRange;
      head.run_for_keys({first, lesser(first + kKeyRange, task.at.keys)}, false, own);
    });
  });
}

template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
