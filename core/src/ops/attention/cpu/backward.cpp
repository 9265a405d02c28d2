// FlashAttention's backward pass. Each pair of a query tile and a key block adds to dq, dk and dv.
// With enough heads, a task takes all of one key head's pairs. Otherwise one set of tasks takes a
// band each for dq, and another a range of keys each for dk and dv. Both ways add in the same
// order, so threads change no bits.
#include "math/reductions.h"
#include "ops/attention/cpu/bands.h"
#include "runtime/no_memory.h"

namespace polykern::attention {
namespace {

constexpr int kKeyRange = 4 * kKeyBlock;

template <class R>
struct alignas(64) Scratch {
  KeyBlock<R> block;
  PerRow<R> weights[kKeyBlock], grad_scores[kKeyBlock], cap_slopes[kKeyBlock];
};

template <class R>
struct alignas(64) TileState {
  PerRow<R> q[kAttentionMaxHeadSize], grad_out[kAttentionMaxHeadSize],
      grad_q[kAttentionMaxHeadSize];
  R plain_q[kTileRows<R> * kMostPitch], plain_grad_out[kTileRows<R> * kMostPitch];
  /// `mean_pull` is the weighted mean of the weights' gradients, less that of lse.
  PerRow<R> lse, lse_rest, mean_pull;
};

template <class R>
class HeadBackward {
  using V = Vec<R>;

 public:
  HeadBackward(const Backward& pass, const Tasks::Task& task, int height, Scratch<R>& scratch,
               TileState<R>* states)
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
    for (int64_t band = 0; band < Band<R>::count(pass_, at_, height_); ++band)
      take(band, keys, with_queries, acc);
    for (int64_t key = keys.begin; key < keys.end; ++key, acc += sums_pitch(pass_)) {
      write_row(pass_.grad_k, pass_.key_offset(pass_.grad_k, at_, key, head_), pass_.size, acc);
      write_row(pass_.grad_v, pass_.key_offset(pass_.grad_v, at_, key, head_), pass_.value_size,
                acc + pitch_for(pass_.size));
    }
  }

  static int64_t sums_pitch(const Inputs& in) {
    return pitch_for(in.size) + pitch_for(in.value_size);
  }

 private:
  void take(int64_t index, Span range, bool with_queries, R* acc) const {
    const Band<R> band(pass_, at_, head_, height_, index);
    for (int i = 0; i < band.size; ++i) {
      const Span seen = overlap(range, band[i].seen_by_any);
      if (seen.begin < seen.end || with_queries) read(band[i], states_[i]);
    }
    band.sweep(range, scratch_.block, [&](int i, const Keys<R>& keys) {
      const QueryTile<R>& tile = band[i];
      TileState<R>& state = states_[i];
      score(tile, state, keys);
      tile.multiply(keys.v, keys.count, pass_.value_size, state.grad_out, scratch_.grad_scores);
      for (int r = 0; r < tile.rows; r += kLanes<R>) pass_softmax(tile, state, keys, r);
      if (with_queries)
        tile.add_weighted(keys.k, keys.count, pass_.size, scratch_.grad_scores, state.grad_q);
      if (!acc) return;
      R* first = acc + (keys.first - range.begin) * sums_pitch(pass_);
      add_over_rows(tile, keys.count, scratch_.grad_scores, state.plain_q, pass_.size, first);
      add_over_rows(tile, keys.count, scratch_.weights, state.plain_grad_out, pass_.value_size,
                    first + pitch_for(pass_.size));
    });
    PerRow<R> ones;
    for (R& one : ones) one = 1;
    for (int i = 0; i < band.size && with_queries; ++i)
      band[i].write(pass_.grad_q, pass_.size, states_[i].grad_q, ones);
  }

  void read(const QueryTile<R>& tile, TileState<R>& state) const {
    tile.read(pass_.q, pass_.size, state.q, state.plain_q);
    tile.read(pass_.grad_out, pass_.value_size, state.grad_out, state.plain_grad_out);
    std::memset(state.grad_q, 0, pass_.size * sizeof(PerRow<R>));
    R out[kMostPitch];
    for (int r = 0; r < tile.vectors * kLanes<R>; ++r) {
      read_row(pass_.out, tile.offset(pass_.out, r), pass_.value_size, out);
      const R lse = tile.statistic(pass_.lse, r);
      const bool empty = lse == -kInfinity<R>;
      const R by_lse = pass_.grad_lse && !empty ? tile.statistic(pass_.grad_lse, r) : 0;
      state.lse[r] = empty ? 0 : lse;
      state.lse_rest[r] = tile.statistic(pass_.lse_rest, r);
      state.mean_pull[r] =
          dot(out, state.plain_grad_out + r * pitch_for(pass_.value_size), pass_.value_size) -
          by_lse;
    }
  }

  /// As the forward pass did, to the bit: lse must cancel the largest score, however large.
  void score(const QueryTile<R>& tile, const TileState<R>& state, const Keys<R>& keys) const {
    if (has_few_gqa_rows(pass_)) {
      for (int j = 0; j < keys.count; ++j)
        multiply_gqa_rows(state.plain_q, tile.rows, pass_.size, keys.k + j * pitch_for(pass_.size),
                          scratch_.weights[j]);
    } else {
      tile.multiply(keys.k, keys.count, pass_.size, state.q, scratch_.weights);
    }
    tile.make_scores(keys, scratch_.weights, scratch_.cap_slopes);
  }

  /// Turns scores into weights, and the weights' gradients into those of q . k.
  void pass_softmax(const QueryTile<R>& tile, const TileState<R>& state, const Keys<R>& keys,
                    int r) const {
    const V lse = load(state.lse + r), rest = load(state.lse_rest + r),
            mean = load(state.mean_pull + r);
    const R scale = pass_.scale;
    const bool capped = R(pass_.softcap) != 0;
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

  void add_over_rows(const QueryTile<R>& tile, int keys, const PerRow<R>* by_key, const R* rows,
                     int size, R* acc) const {
    MicroGemm<R>{by_key[0], kTileRows<R>,      1,         rows, pitch_for(size),
                 acc,       sums_pitch(pass_), tile.rows, true}
        .run(keys, ceil_div(size, kLanes<R>));
  }

  const Backward& pass_;
  const Place at_;
  const int64_t head_;
  const int height_;
  Scratch<R>& scratch_;
  TileState<R>* states_;
};

}  // namespace

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    using Head = HeadBackward<R>;
    const int workers = threads_for_pass(context, pass),
              height = Band<R>::height_for(pass, workers);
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
    auto* scratch = workspace.take<Scratch<R>>(workers);
    auto* states = workspace.take<TileState<R>>(workers * height);
    R* acc = workspace.take<R>(workers * sums_size);
    if (workspace.counting()) return;

    zero_padding(context, pass.query_sequences, pass.grad_q, pass.heads, pass.size);
    zero_padding(context, pass.key_sequences, pass.grad_k, pass.key_heads, pass.size);
    zero_padding(context, pass.key_sequences, pass.grad_v, pass.key_heads, pass.value_size);
    const auto ranges = [](const Place& at) { return ceil_div(at.keys, kKeyRange); };
    const auto parts = [&](const Place& at) {
      return whole_heads ? 1 : ranges(at) + Band<R>::count(pass, at, height);
    };
    tasks.run(context, workers, parts, [&](int64_t worker, const Tasks::Task& task) {
      const Head head(pass, task, height, scratch[worker], states + worker * height);
      R* own = acc + worker * sums_size;
      if (whole_heads) return head.run_for_keys({0, task.at.keys}, true, own);
      const int64_t bands = Band<R>::count(pass, task.at, height);
      if (task.part < bands) return head.run_for_queries(task.part);
      // The first keys, which causal rows see most, are handed out first.
      const int64_t first = (bands + ranges(task.at) - 1 - task.part) * kKeyRange;
      head.run_for_keys({first, lesser(first + kKeyRange, task.at.keys)}, false, own);
    });
  });
}

template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
