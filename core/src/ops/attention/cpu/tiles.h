// What the CPU kernels share. A tile is a few vectors' worth of query rows of one key head: each
// query position with each head of the group, so that they share every read of k and v. Scores are
// held transposed, a key to a row, so that softmax never sums across lanes.
#pragma once

#include "cpu/math.h"
#include "cpu/micro_gemm.h"
#include "cpu/padding.h"
#include "cpu/rows.h"
#include "cpu/transpose.h"
#include "math/reductions.h"
#include "ops/attention/dropout.h"
#include "ops/attention/kernels.h"

namespace polykern::attention {
namespace {

using namespace cpu;

/// Keys are taken in blocks that start at multiples of this.
constexpr int kKeyBlock = 96;

template <class R>
constexpr int kTileRows = kGemmVectors * kLanes<R>;
template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();

/// A number for each of the tile's rows.
template <class R>
using PerRow = R[kTileRows<R>];

/// The pitch of rows of `size` channels, which keeps them from sharing a few cache sets.
POLYKERN_INLINE int pitch_for(int size) { return ceil_div(size, 16) * 16 | 16; }
constexpr int kMostPitch = kAttentionMaxHeadSize + 16;

/// A run of keys within one block.
struct Keys {
  int64_t first;
  int count;
};

/// A GQA row is one query of one head of a group. So few would leave a tile's lanes idle.
constexpr int kFewGqaRows = lesser(8, kTileRows<double>);

POLYKERN_INLINE bool has_few_gqa_rows(const Inputs& in) {
  const Sequences& queries = in.query_sequences;
  const int64_t gqa_rows = queries.length * in.group;
  return !queries.packed() && queries.count && gqa_rows && gqa_rows <= kFewGqaRows;
}

/// to[r] = GQA row r of `q` times `key`, with vectors along the channels. Spare lanes get 0.
template <class R>
POLYKERN_INLINE void multiply_gqa_rows(const R* q, int gqa_rows, int size, const R* key, R* to) {
  const int pitch = pitch_for(size);
  int r = 0;
  for (int i = 0; i < gqa_rows; i += kLanes<R>) store(to + i, Vec<R>{});
  for (; r + 4 <= gqa_rows; r += 4) {
    Vec<R> acc[4] = {};
    for (int i = 0; i < size; i += kLanes<R>) {
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) acc[n] += load(q + (r + n) * pitch + i) * load(key + i);
    }
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) to[r + n] = sum_of_lanes(acc[n]);
  }
  for (; r < gqa_rows; ++r) to[r] = dot(q + r * pitch, key, size);
}

template <class R>
class QueryTile {
  using V = Vec<R>;
  using Words = typename VectorOf<uint32_t, kLanes<R>>::type;
  static constexpr int kRows = kTileRows<R>;

 public:
  QueryTile(const Inputs& in, const Place& at, int64_t key_head, int64_t index)
      : rows(lesser<int64_t>(kRows, at.queries * in.group - index * kRows)),
        vectors(ceil_div(rows, kLanes<R>)),
        in_(in),
        at_(at) {
    const uint64_t seed = in.dropout_seed();
    for (int r = 0; r < vectors * kLanes<R>; ++r) {
      // Spare lanes repeat the last row.
      const int64_t row = index * kRows + lesser(r, rows - 1);
      queries_[r] = row / in.group;
      heads_[r] = key_head * in.group + row % in.group;
      if (in.alibi_slopes)
        slopes_[r] = load_one(in.alibi_slopes, in.alibi_slopes.offset(at.sequence, heads_[r]));
      if (in.dropout == 0) continue;
      const uint64_t secret = row_secret(seed, at.sequence, heads_[r], queries_[r]);
      secrets_[0][r / kLanes<R>][r % kLanes<R>] = secret;
      secrets_[1][r / kLanes<R>][r % kLanes<R>] = secret >> 32;
    }
    const Span first = in.visible(at, queries_[0]), last = in.visible(at, queries_[rows - 1]);
    seen_by_any = {first.begin, last.end};
    seen_by_all_ = {last.begin, first.end};
  }

  static int64_t count(const Inputs& in, const Place& at) {
    return ceil_div(at.queries * in.group, kRows);
  }

  int64_t offset(const Strided<4>& tokens, int r) const {
    return tokens.offset(at_.row, at_.first_query + queries_[r], heads_[r], 0);
  }
  R& statistic(const Strided<3>& tensor, int r) const {
    return *tensor.at<R>(at_.row, heads_[r], at_.first_query + queries_[r]);
  }

  /// Takes in the sink, writes lse, and gives the factor that turns accumulators into results.
  R close(const Forward& pass, int r, double largest, double total) const {
    double own = 1;
    const double sink =
        in_.sinks ? load_one(in_.sinks, in_.sinks.offset(heads_[r])) : -kInfinity<R>;
    if (sink != -kInfinity<R>) {
      const double most = greater(largest, sink);
      own = __builtin_exp(largest - most);
      total = total * own + __builtin_exp(sink - most), largest = most;
    }
    const double log_total = __builtin_log(total);
    const R lse = statistic(pass.lse, r) = largest + log_total;
    if (pass.lse_rest) statistic(pass.lse_rest, r) = total == 0 ? 0 : (largest - lse) + log_total;
    return total == 0 ? 0 : own / total;
  }

  int64_t head_of(int r) const { return heads_[r]; }
  int64_t query_of(int r) const { return queries_[r]; }

  /// Writes the transpose of `channels`, with each row times its factor.
  void write(const Strided<4>& tokens, int size, const PerRow<R>* channels,
             const PerRow<R>& factors) const {
    alignas(64) R lines[kLanes<R>][kMostPitch];
    for (int r = 0; r < rows; ++r) {
      if (r % kLanes<R> == 0)
        transpose(channels[0] + r, kRows, size, kLanes<R>, lines[0], kMostPitch);
      R* const line = lines[r % kLanes<R>];
      for (int i = 0; i < size; i += kLanes<R>) store(line + i, load(line + i) * factors[r]);
      write_row(tokens, offset(tokens, r), size, line);
    }
  }

  /// From the products of q and k, in place. Hidden keys score -inf. `cap_slopes`, if given, gets
  /// the derivative of any softcap.
  void make_scores(Keys keys, PerRow<R>* scores, PerRow<R>* cap_slopes = nullptr) const {
    const auto update = [&](const auto& body) {
      for (int j = 0; j < keys.count; ++j) {
        for (int r = 0; r < vectors * kLanes<R>; r += kLanes<R>)
          store(scores[j] + r, body(load(scores[j] + r), j, r));
      }
    };
    const R scale = in_.scale, cap = in_.softcap, scale_to_cap = in_.scale / in_.softcap;
    if (cap == 0) {
      update([&](V s, int, int) { return s * scale; });
    } else {
      update([&](V s, int j, int r) {
        const V squashed = tanh(s * scale_to_cap);
        if (cap_slopes) store(cap_slopes[j] + r, (1 - squashed) * (1 + squashed));
        return squashed * cap;
      });
    }
    PerRow<R> low, high;
    if (in_.alibi_slopes) {
      for (int r = 0; r < vectors * kLanes<R>; ++r)
        low[r] = in_.diagonal(at_, queries_[r]) - keys.first;
      update([&](V s, int j, int r) {
        const V distance = load(low + r) - R(j);
        return s - load(slopes_ + r) * (distance < 0 ? -distance : distance);
      });
    }
    if (in_.mask) apply_mask(keys, scores);
    if (keys.first < seen_by_all_.begin || keys.first + keys.count > seen_by_all_.end) {
      for (int r = 0; r < vectors * kLanes<R>; ++r) {
        const Span seen = in_.visible(at_, queries_[r]);
        low[r] = seen.begin - keys.first, high[r] = seen.end - keys.first;
      }
      update([&](V s, int j, int r) {
        return ((load(low + r) <= R(j)) & (R(j) < load(high + r))) ? s : splat<V>(-kInfinity<R>);
      });
    }
  }

  bool drops() const { return in_.dropout != 0; }

  /// What dropout makes of one key's `values` in the vector of rows from r on.
  POLYKERN_INLINE V drop(V values, int64_t key, int r) const {
    if (!drops()) return values;
    using Signed = typename VectorOf<int32_t, kLanes<R>>::type;
    const Words drawn = draw(secrets_[0][r / kLanes<R>], secrets_[1][r / kLanes<R>], key) >> 8;
    return __builtin_convertvector(Signed(drawn), V) < threshold_ ? V{} : values * boost_;
  }

  const int rows, vectors;
  Span seen_by_any;

 private:
  void apply_mask(Keys keys, PerRow<R>* scores) const {
    const Strided<4>& mask = in_.mask;
    R added[kKeyBlock];
    for (int r = 0; r < rows; ++r) {
      const int64_t offset = mask.offset(at_.row, heads_[r], queries_[r], keys.first);
      if (mask.dtype == DType::bool8) {
        const uint8_t* keep = static_cast<const uint8_t*>(mask.data) + offset;
        for (int j = 0; j < keys.count; ++j)
          added[j] = keep[j * mask.inner_stride()] ? 0 : -kInfinity<R>;
      } else {
        read_row(mask, offset, keys.count, added);
      }
      for (int j = 0; j < keys.count; ++j) scores[j][r] += added[j];
    }
  }

  const Inputs& in_;
  const Place at_;
  const R threshold_ = dropout_threshold(in_.dropout) >> 8, boost_ = 1 / (1 - in_.dropout);
  Span seen_by_all_;
  int64_t queries_[kRows], heads_[kRows];
  PerRow<R> slopes_ = {};
  Words secrets_[2][kGemmVectors] = {};
};

/// Each row's largest score so far, and its sum of exponentials relative to that.
template <class R>
struct RunningSoftmax {
  PerRow<R> largest, total;

  void reset() {
    for (int r = 0; r < kTileRows<R>; ++r) largest[r] = -kInfinity<R>, total[r] = 0;
  }

  /// Turns one vector of rows' scores into weights, and returns the factor for their accumulators.
  Vec<R> update(const QueryTile<R>& tile, Keys keys, int r, PerRow<R>* weights) {
    using V = Vec<R>;
    const int count = keys.count;
    const V before = load(largest + r);
    const auto larger = [](V a, V b) { return a > b ? a : b; };
    // Four chains, so that no comparison waits for the one before.
    V chains[4] = {before, before, before, before}, sum{};
    for (int j = 0; j < count; j += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        chains[i] = larger(load(weights[lesser(j + i, count - 1)] + r), chains[i]);
    }
    const V most = larger(larger(chains[0], chains[1]), larger(chains[2], chains[3]));
    const V base = most == -kInfinity<R> ? V{} : most, rescale = cpu::exp(before - base);
#pragma GCC unroll 2
    for (int j = 0; j < count; ++j) {
      const V weight = cpu::exp(load(weights[j] + r) - base);
      sum += weight;
      store(weights[j] + r, weight);
    }
    for (int j = 0; tile.drops() && j < count; ++j)
      store(weights[j] + r, tile.drop(load(weights[j] + r), keys.first + j, r));
    store(largest + r, most);
    store(total + r, load(total + r) * rescale + sum);
    return rescale;
  }
};

POLYKERN_INLINE int threads_for_pass(const Context& context, const Inputs& in) {
  const double pairs =
      1.0 * in.query_sequences.rows * in.query_sequences.length * in.key_sequences.length;
  return threads_for(context, lesser(pairs * in.heads * (in.size + in.value_size) / 16, 1e15));
}

}  // namespace
}  // namespace polykern::attention
