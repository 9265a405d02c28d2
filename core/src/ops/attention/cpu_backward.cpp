// Each pair of a query tile and a key block adds to dq, dk and dv. With enough heads, a task takes
// all of one key head's pairs. Otherwise one set of tasks takes a tile each for dq, and another a
// range of keys each for dk and dv. Both ways add in the same order, so threads change no bits.
#include "ops/attention/tiles.h"

namespace polykern::attention {
namespace {

constexpr int kKeyRange = 4 * kKeyBlock;

template <class R>
struct alignas(64) Scratch {
  KeyBlock<R> keys;
  alignas(64) PerRow<R> q[kAttentionMaxHeadSize], grad_out[kAttentionMaxHeadSize],
      grad_q[kAttentionMaxHeadSize];
  PerRow<R> weights[kKeyBlock], grad_scores[kKeyBlock], cap_slopes[kKeyBlock];
  R plain_q[kTileRows<R> * kMostPitch], plain_grad_out[kTileRows<R> * kMostPitch];
  /// `mean_pull` is the weighted mean of the weights' gradients, less that of lse.
  PerRow<R> lse, lse_rest, mean_pull;
};

template <class R>
class HeadBackward {
  using V = Vec<R>;

 public:
  HeadBackward(const Backward& pass, const Tasks::Task& task, Scratch<R>& scratch)
      : pass_(pass), at_(task.at), head_(task.key_head), scratch_(scratch) {}

  void run_for_queries(int64_t tile) const { take(tile, {0, at_.keys}, true, nullptr); }

  /// `sums` has room for the gradients of these keys and values.
  void run_for_keys(Span keys, bool with_queries, R* sums) const {
    std::memset(sums, 0, (keys.end - keys.begin) * sums_pitch(pass_) * sizeof(R));
    for (int64_t tile = 0; tile < QueryTile<R>::count(pass_, at_); ++tile)
      take(tile, keys, with_queries, sums);
    for (int64_t key = keys.begin; key < keys.end; ++key, sums += sums_pitch(pass_)) {
      write_row(pass_.grad_k, pass_.key_offset(pass_.grad_k, at_, key, head_), pass_.size, sums);
      write_row(pass_.grad_v, pass_.key_offset(pass_.grad_v, at_, key, head_), pass_.value_size,
                sums + pitch_for(pass_.size));
    }
  }

  static int64_t sums_pitch(const Inputs& in) {
    return pitch_for(in.size) + pitch_for(in.value_size);
  }

 private:
  void take(int64_t index, Span range, bool with_queries, R* sums) const {
    const QueryTile<R> tile(pass_, at_, head_, index);
    const int64_t begin = greater(range.begin, tile.seen_by_any.begin),
                  end = lesser(range.end, tile.seen_by_any.end);
    if (begin >= end && !with_queries) return;
    read(tile);
    KeyBlock<R>& keys = scratch_.keys;
    for (int64_t key = begin; key < end; key += keys.count) {
      keys.read(pass_, at_, head_, key, end);
      tile.score(keys, scratch_.q, scratch_.weights, scratch_.cap_slopes);
      tile.multiply(keys.v, keys.count, pass_.value_size, scratch_.grad_out, scratch_.grad_scores);
      for (int i = 0; i < tile.vectors; ++i) pass_softmax(tile, i * kLanes<R>);
      if (with_queries)
        tile.add_weighted(keys.k, keys.count, pass_.size, scratch_.grad_scores, scratch_.grad_q);
      if (!sums) continue;
      R* first = sums + (key - range.begin) * sums_pitch(pass_);
      add_over_rows(tile, scratch_.grad_scores, scratch_.plain_q, pass_.size, first);
      add_over_rows(tile, scratch_.weights, scratch_.plain_grad_out, pass_.value_size,
                    first + pitch_for(pass_.size));
    }
    PerRow<R> ones;
    for (R& one : ones) one = 1;
    if (with_queries) tile.write(pass_.grad_q, pass_.size, scratch_.grad_q, ones);
  }

  void read(const QueryTile<R>& tile) const {
    tile.read(pass_.q, pass_.size, scratch_.q, scratch_.plain_q);
    tile.read(pass_.grad_out, pass_.value_size, scratch_.grad_out, scratch_.plain_grad_out);
    std::memset(scratch_.grad_q, 0, pass_.size * sizeof(PerRow<R>));
    R out[kMostPitch];
    for (int r = 0; r < tile.vectors * kLanes<R>; ++r) {
      read_row(pass_.out, tile.offset(pass_.out, r), pass_.value_size, out);
      const R lse = tile.statistic(pass_.lse, r);
      const bool empty = lse == -kInfinity<R>;
      const R by_lse = pass_.grad_lse && !empty ? tile.statistic(pass_.grad_lse, r) : 0;
      scratch_.lse[r] = empty ? 0 : lse;
      scratch_.lse_rest[r] = tile.statistic(pass_.lse_rest, r);
      scratch_.mean_pull[r] =
          dot(out, scratch_.plain_grad_out + r * pitch_for(pass_.value_size), pass_.value_size) -
          by_lse;
    }
  }

  /// Turns scores into weights, and the weights' gradients into those of q . k.
  void pass_softmax(const QueryTile<R>& tile, int r) const {
    const V lse = load(scratch_.lse + r), rest = load(scratch_.lse_rest + r),
            mean = load(scratch_.mean_pull + r);
    const R scale = pass_.scale;
    const bool capped = R(pass_.softcap) != 0;
    const int count = scratch_.keys.count;
    for (int j = 0; j < count; ++j) {
      const int64_t key = scratch_.keys.first + j;
      const V weight = cpu::exp((load(scratch_.weights[j] + r) - lse) - rest);
      const V grad =
          (tile.drop(load(scratch_.grad_scores[j] + r), key, r) - mean) * (weight * scale);
      store(scratch_.grad_scores[j] + r, capped ? grad * load(scratch_.cap_slopes[j] + r) : grad);
      store(scratch_.weights[j] + r, tile.drop(weight, key, r));
    }
  }

  void add_over_rows(const QueryTile<R>& tile, const PerRow<R>* by_key, const R* rows, int size,
                     R* sums) const {
    Product<R>{by_key[0], kTileRows<R>,      1,         rows, pitch_for(size),
               sums,      sums_pitch(pass_), tile.rows, true}
        .run(scratch_.keys.count, ceil_div(size, kLanes<R>));
  }

  const Backward& pass_;
  const Place at_;
  const int64_t head_;
  Scratch<R>& scratch_;
};

}  // namespace

template <Isa>
void backward_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    using Head = HeadBackward<R>;
    const int workers = threads_for_pass(context, pass);
    int64_t longest = 0;
    double work = 0, most_work = 0;
    for (int64_t sequence = 0; sequence < pass.query_sequences.count; ++sequence) {
      const Place at = pass.place(sequence);
      longest = greater(longest, at.keys);
      work += 1.0 * at.queries * at.keys * pass.key_heads;
      most_work = greater(most_work, 1.0 * at.queries * at.keys);
    }
    // Splitting takes seven products for a pair, where whole heads take five.
    const bool whole_heads = 5 * most_work * workers <= 7 * work;
    const int64_t sums_size = (whole_heads ? longest : kKeyRange) * Head::sums_pitch(pass);
    const Tasks tasks(pass, workspace);
    auto* scratch = workspace.take<Scratch<R>>(workers);
    R* sums = workspace.take<R>(workers * sums_size);
    if (workspace.counting()) return;

    zero_tail(pass.query_sequences, pass.grad_q, pass.heads, pass.size);
    zero_tail(pass.key_sequences, pass.grad_k, pass.key_heads, pass.size);
    zero_tail(pass.key_sequences, pass.grad_v, pass.key_heads, pass.value_size);
    const auto ranges = [](const Place& at) { return ceil_div(at.keys, kKeyRange); };
    const auto parts = [&](const Place& at) {
      return whole_heads ? 1 : ranges(at) + QueryTile<R>::count(pass, at);
    };
    tasks.run(context, workers, parts, [&](int64_t worker, const Tasks::Task& task) {
      const Head head(pass, task, scratch[worker]);
      R* own = sums + worker * sums_size;
      if (whole_heads) return head.run_for_keys({0, task.at.keys}, true, own);
      const int64_t tiles = QueryTile<R>::count(pass, task.at);
      if (task.part < tiles) return head.run_for_queries(task.part);
      // The first keys, which causal rows see most, are handed out first.
      const int64_t first = (tiles + ranges(task.at) - 1 - task.part) * kKeyRange;
      head.run_for_keys({first, lesser(first + kKeyRange, task.at.keys)}, false, own);
    });
  });
}

template void backward_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
