// Split-KV decoding. For a few queries on many keys, where only the reading counts. A task takes a
// few neighbouring key heads through one split of a sequence's keys, with vectors running along the
// channels. Splits depend on the lengths alone and are joined in order, so threads change no bits.
#include <optional>

#include "cpu/prefetch.h"
#include "ops/attention/cpu/tiles.h"

namespace polykern::attention {
namespace {

constexpr int kTaskHeads = 8, kStepKeys = 16, kLeastSplit = 128, kEnoughSplits = 128;

template <class R>
struct alignas(64) Scratch {
  R q[kTaskHeads][kFewGqaRows * kMostPitch], key[kMostPitch], values[kStepKeys * kMostPitch];
  PerRow<R> weights[kStepKeys];
};

/// Where a step's keys start in k and v, for head 0.
struct Step {
  int64_t first, k[kStepKeys], v[kStepKeys];
  int count;

  Step(const Inputs& in, const Place& at, int64_t first, int64_t end)
      : first(first), count(clamped<int64_t>(end - first, 0, kStepKeys)) {
    for (int j = 0; j < count; ++j)
      k[j] = in.key_offset(in.k, at, first + j, 0), v[j] = in.key_offset(in.v, at, first + j, 0);
  }
};

template <class R>
class Split {
 public:
  Split(const Forward& pass, const Context& context, Workspace& workspace)
      : pass_(pass),
        sequences_(pass.query_sequences.count),
        most_splits_(clamped<int64_t>(pass.key_sequences.length / kLeastSplit, 1,
                                      ceil_div(kEnoughSplits, sequences_))),
        gqa_rows_(pass.query_sequences.length * pass.group),
        pitch_(pitch_for(pass.value_size)),
        workers_(threads_for_pass(context, pass)),
        scratch_(workspace.take<Scratch<R>>(workers_)),
        softmaxes_(workspace.take<RunningSoftmax<R>>(partial(sequences_, 0, 0))),
        acc_(workspace.take<R>(partial(sequences_, 0, 0) * gqa_rows_ * pitch_)) {}

  void run(const Context& context) const {
    const int64_t runs = ceil_div(pass_.key_heads, kTaskHeads), heads = pass_.key_heads;
    for_each_task(context, workers_, sequences_ * most_splits_ * runs,
                  [&](int64_t worker, int64_t task) {
                    const Place at = pass_.place(task / runs / most_splits_);
                    const int64_t split = task / runs % most_splits_;
                    if (split < splits_of(at))
                      attend(at, split, task % runs * kTaskHeads, scratch_[worker]);
                  });
    parallel_ranges(context, sequences_ * heads, most_splits_ * gqa_rows_ * pitch_,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i) join(pass_.place(i / heads), i % heads);
                    });
  }

 private:
  int64_t partial(int64_t sequence, int64_t split, int64_t head) const {
    return (sequence * most_splits_ + split) * pass_.key_heads + head;
  }
  R* accumulator_of(int64_t partial, int gqa_row) const {
    return acc_ + (partial * gqa_rows_ + gqa_row) * pitch_;
  }

  Span keys_of(const Place& at) const {
    const int64_t begin = pass_.visible(at, 0).begin;
    return {begin, greater(begin, pass_.visible(at, at.queries - 1).end)};
  }
  int64_t splits_of(const Place& at) const {
    const Span keys = keys_of(at);
    return clamped<int64_t>((keys.end - keys.begin) / kLeastSplit, 1, most_splits_);
  }

  void attend(const Place& at, int64_t split, int64_t first_head, Scratch<R>& scratch) const {
    const int heads = lesser<int64_t>(kTaskHeads, pass_.key_heads - first_head);
    const int64_t first_partial = partial(at.sequence, split, first_head);
    std::optional<QueryTile<R>> tiles[kTaskHeads];
    for (int h = 0; h < heads; ++h) {
      const QueryTile<R>& tile = tiles[h].emplace(pass_, at, first_head + h, 0);
      for (int r = 0; r < gqa_rows_; ++r)
        read_row(pass_.q, tile.offset(pass_.q, r), pass_.size,
                 scratch.q[h] + r * pitch_for(pass_.size));
      softmaxes_[first_partial + h].reset();
    }
    std::memset(accumulator_of(first_partial, 0), 0, heads * gqa_rows_ * pitch_ * sizeof(R));

    const Span all = keys_of(at);
    const int64_t length = ceil_div(all.end - all.begin, splits_of(at)),
                  begin = all.begin + split * length, end = lesser(begin + length, all.end);
    for (Step step(pass_, at, begin, end); step.count;) {
      const Step next(pass_, at, step.first + kStepKeys, end);
      for (int h = 0; h < heads; ++h) {
        const bool last = h + 1 == heads;
        read(step, first_head + h, last ? next : step, last ? first_head : first_head + h + 1,
             scratch.q[h], scratch);
        add(*tiles[h], step, first_partial + h, scratch);
      }
      step = next;
    }
  }

  /// Leaves one head's products and values in `scratch`, and asks for those that come next.
  void read(const Step& step, int64_t head, const Step& coming, int64_t coming_head, const R* q,
            Scratch<R>& scratch) const {
    const Strided<4>&k = pass_.k, &v = pass_.v;
    const int size = pass_.size, value_size = pass_.value_size;
    for (int j = 0; j < step.count; ++j) {
      if (j < coming.count) prefetch_row(k, coming.k[j] + coming_head * k.strides[2], size);
      read_row(k, step.k[j] + head * k.strides[2], size, scratch.key);
      multiply_gqa_rows(q, gqa_rows_, size, scratch.key, scratch.weights[j]);
      if (j < coming.count) prefetch_row(v, coming.v[j] + coming_head * v.strides[2], value_size);
      read_row(v, step.v[j] + head * v.strides[2], value_size, scratch.values + j * pitch_);
    }
  }

  void add(const QueryTile<R>& tile, const Step& step, int64_t partial, Scratch<R>& scratch) const {
    const Keys keys{step.first, step.count};
    tile.make_scores(keys, scratch.weights);
    PerRow<R> rescales;
    for (int r = 0; r < gqa_rows_; r += kLanes<R>)
      store(rescales + r, softmaxes_[partial].update(tile, keys, r, scratch.weights));
    for (int r = 0; r < gqa_rows_; ++r) {
      R* acc = accumulator_of(partial, r);
      for (int i = 0; rescales[r] != 1 && i < pass_.value_size; i += kLanes<R>)
        store(acc + i, load(acc + i) * rescales[r]);
    }
    MicroGemm<R>{scratch.weights[0],
                 1,
                 kTileRows<R>,
                 scratch.values,
                 pitch_,
                 accumulator_of(partial, 0),
                 pitch_,
                 keys.count,
                 true}
        .run(gqa_rows_, ceil_div(pass_.value_size, kLanes<R>));
  }

  void join(const Place& at, int64_t head) const {
    const QueryTile<R> tile(pass_, at, head, 0);
    const int64_t first = partial(at.sequence, 0, head),
                  end = partial(at.sequence, splits_of(at), head), stride = pass_.key_heads;
    for (int r = 0; r < gqa_rows_; ++r) {
      R largest = -kInfinity<R>, total = 0, row[kMostPitch] = {};
      for (int64_t p = first; p < end; p += stride)
        largest = greater(largest, softmaxes_[p].largest[r]);
      const R base = largest == -kInfinity<R> ? 0 : largest;
      for (int64_t p = first; p < end; p += stride) {
        const R factor = __builtin_exp(softmaxes_[p].largest[r] - base);
        total += softmaxes_[p].total[r] * factor;
        for (int i = 0; i < pass_.value_size; i += kLanes<R>)
          store(row + i, load(row + i) + load(accumulator_of(p, r) + i) * factor);
      }
      const R inverse = tile.close(pass_, r, largest, total);
      for (int i = 0; i < pass_.value_size; i += kLanes<R>) store(row + i, load(row + i) * inverse);
      write_row(pass_.out, tile.offset(pass_.out, r), pass_.value_size, row);
    }
  }

  const Forward& pass_;
  const int64_t sequences_, most_splits_;
  const int gqa_rows_, pitch_, workers_;
  Scratch<R>* scratch_;
  RunningSoftmax<R>* softmaxes_;  // [sequences, most splits, key heads]
  R* acc_;                        // The same, by [GQA rows, pitch].
};

}  // namespace

template <Isa>
void forward_split_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    const Split<R> split(pass, context, workspace);
    if (!workspace.counting()) split.run(context);
  });
}

template void forward_split_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
