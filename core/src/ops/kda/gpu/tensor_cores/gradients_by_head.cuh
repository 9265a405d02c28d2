// The gradients of q, k, v, g and beta with one gate a head, from the two scans' residuals and
// checkpoints. A block takes one stretch of one query head, value head by value head.
//
// The decays multiply contraction.cuh's 64 x 64 gradients of P and A. Those are summed over the
// value heads, and then meet raw q and k once, on tensor cores. A gate's gradient is the sum of the
// terms of all the pairs of tokens on either side of it, each of which holds its decay.
#pragma once

#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"

namespace polykern::kda::tensor_cores {

template <int Keys>
class HeadGradients {
  using Sums = Contraction<Keys>;
  using Lanes = ChannelPairs<Keys, Holding::tiles>;
  using PairTiles = Accumulator[Sums::kOwnPairs][kReaders];

  struct Decays {
    float steps[kStretch], since_start[kStretch], to_end[kStretch];  // Within each chunk.
    float within[kStretchChunks][kChunk][kChunk];                    // From a column to a row.
    Math::Gated gates[kStretch];
  };

  struct PairTerms {
    float pairs[kStretch][kStretch + 1];
    typename Lanes::TeamSums sums;
    float writes[kStretch], through[Sums::kTeams];
  };

  struct Last {
    Padded<BFloat16, kChunk, kReaders * 2 * kTile> dots[kPairs];
    typename Lanes::TeamSums sums;
  };

 public:
  struct Memory {
    union {
      ContractionMemory<Keys> contraction;
      PairTerms terms;
      Last last;
    };
    StretchScales scales;
    Decays decays;
  };

  __device__ __forceinline__ HeadGradients(const Job& job, const Item& item)
      : job_(job), item_(item), key_head_(item.head / job.group), memory_(*dynamic_shared<Memory>()) {}

  template <class Next>
  __device__ __forceinline__ void run(float2* parameter_sums, const Next& next) {
    Sums::prefetch_rows(job_, job_.k, item_, key_head_, job_.key_size);
    Sums::prefetch_rows(job_, job_.q, item_, key_head_, job_.key_size);
#pragma unroll 1
    for (int member = 0; member < job_.group; ++member, parameter_sums += kStretch) {
      const Item item(job_, item_, item_.head + member);
      Sums sums(job_, item, memory_.contraction);
      if (job_.tune[2] & 1) Sums::prefetch_values(job_, item);
      if (threadIdx.x < kStretch) sums.set_scales(threadIdx.x, memory_.scales), set_decays(item);
      sums.run(memory_.scales);
      if (!(job_.tune[2] & 2)) {
        const Item later = member + 1 < job_.group ? Item(job_, item_, item.head + 1) : next();
        if (later.tokens > 0) Sums::prefetch_values(job_, later);
      }
      sums.write_grad_beta(memory_.scales.tokens);
      add_ends(sums);
      if (member == 0) find_grams();
      add_pairs(sums);
      __syncthreads();
      sum_rows();
      __syncthreads();
      write_grad_gates(item, parameter_sums);
      __syncthreads();
    }
    multiply_by_tokens();
    Lanes::write_through_norms(job_, item_, grads_, memory_.scales, memory_.last.sums);
  }

 private:
  /// By a thread for each token.
  __device__ __forceinline__ void set_decays(const Item& item) const {
    Decays& to = memory_.decays;
    const int token = threadIdx.x, chunk = token / kChunk, own = token % kChunk;
    Math::Gated gated = {};
    if (token < item.tokens) {
      const Gates<1> gates(job_, GateParameters<1>(job_, item.head, 0));
      const float raw = load_any(job_.g, job_.g.offset(item.row, item.step + token, item.head, 0));
      with_gate(job_.gate,
                [&](auto gate) { gated = gates.template with_slopes<gate()>(job_, raw, 0); });
    }
    to.gates[token] = gated;
    to.steps[token] = ScalarMath::exp(gated.log_decay);
    sync_wave();
    float since_start = 1, to_end = 1;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float decay = to.steps[chunk * kChunk + i];
      since_start *= i <= own ? decay : 1, to_end *= i > own ? decay : 1;
      to.within[chunk][i][own] = to_end;
    }
    to.since_start[token] = since_start, to.to_end[token] = to_end;
  }

  /// Of the chunks from `first` up to `end`.
  __device__ __forceinline__ float whole(int first, int end) const {
    float product = 1;
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      const float own = memory_.decays.since_start[chunk * kChunk + kChunk - 1];
      product *= chunk >= first && chunk < end ? own : 1;
    }
    return product;
  }

  /// The reads of the state before the stretch, and the writes to the one after it.
  __device__ __forceinline__ void add_ends(Sums& sums) {
    ChannelPair q, k;
    Lanes::load(job_, job_.q, item_, key_head_, q), Lanes::load(job_, job_.k, item_, key_head_, k);
    sums.scale_sums(memory_.scales.tokens);
    float terms[2 * kChunk] = {};
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const int chunk = t / 4, token = Lanes::first_token() + Lanes::after_first(t);
      const float before = memory_.decays.since_start[token] * whole(0, chunk);
      const float after = memory_.decays.to_end[token] * whole(chunk + 1, kStretchChunks);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int i = element(t, c);
        const float by_query = sums.reads[kQueries][chunk].x[i] * before;
        const float by_key = sums.reads[kKeys][chunk].x[i] * before;
        const float by_write = sums.writes[chunk].x[i] * after;
        terms[t] += q[t][c] * by_query + k[t][c] * by_key, terms[kChunk + t] += k[t][c] * by_write;
        grads_[kQueries][t][c] += by_query, grads_[kKeys][t][c] += by_key + by_write;
      }
    }
    Lanes::sum_over_channels(terms, memory_.terms.sums);
    float through[2];
    sums.through_terms(through);
    const float sum = wave_sum(through[0] + through[1], kTileLanes) * whole(0, kStretchChunks);
    if (tile_lane() == 0) memory_.terms.through[tile_team()] = sum;
  }

  __device__ __forceinline__ static int element(int t, int c) {
    return t % 2 + 2 * c + t / 2 % 2 * 4;
  }

  __device__ __forceinline__ void find_grams() {
    Sums::for_each_pair([&](const Pair& pair, int own) {
      grams_[own][kKeys] = grams_[own][kQueries] = {};
#pragma unroll 1
      for (int first = 0; first < job_.key_size; first += kSlab) {
        const auto rows = [&](const Strided<4>& tensor, int chunk, int i) {
          return TokenRows(job_, tensor, item_.row, item_.step + chunk * kChunk,
                           item_.tokens - chunk * kChunk, key_head_, first + i * TokenRows::kChannels);
        };
        const TokenRows q[] = {rows(job_.q, pair.reader, 0), rows(job_.q, pair.reader, 1)};
        const TokenRows k[] = {rows(job_.k, pair.reader, 0), rows(job_.k, pair.reader, 1)};
        const TokenRows w[] = {rows(job_.k, pair.writer, 0), rows(job_.k, pair.writer, 1)};
        with_input_type(job_, [&]<class T>(T) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            k[i].template add_dots<T>(grams_[own][kKeys], w[i]);
            q[i].template add_dots<T>(grams_[own][kQueries], w[i]);
          }
        });
      }
    });
  }

  __device__ __forceinline__ void add_pairs(Sums& sums) {
    const Decays& decays = memory_.decays;
    Sums::for_each_pair([&](const Pair& pair, int own) {
      Sums::scale_dots(sums.dots[own], pair, memory_.scales.tokens);
      const float between = whole(pair.writer + 1, pair.reader);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = pair.reader * kChunk + tile_row(i);
        const int column = pair.writer * kChunk + tile_column(i);
        const float decay = pair.reader == pair.writer
                                ? decays.within[pair.reader][tile_row(i)][tile_column(i)]
                                : decays.since_start[row] * between * decays.to_end[column];
        const float by_key = column < row ? sums.dots[own][kKeys].x[i] * decay : 0;
        const float by_query = column <= row ? sums.dots[own][kQueries].x[i] * decay : 0;
        dots_[own][kKeys].x[i] += by_key, dots_[own][kQueries].x[i] += by_query;
        memory_.terms.pairs[row][column] =
            by_key * grams_[own][kKeys].x[i] + by_query * grams_[own][kQueries].x[i];
      }
    });
  }

  /// Leaves at [i][t] what token i reads from the state and from the tokens before t. Four threads
  /// share a row.
  __device__ __forceinline__ void sum_rows() const {
    PairTerms& terms = memory_.terms;
    for (int n = threadIdx.x; n < kStretch * kStretchChunks; n += Sums::kThreads) {
      const int token = n / kStretchChunks, chunk = n % kStretchChunks;
      float* row = terms.pairs[token] + chunk * kChunk;
      float before[kChunk], sum = 0;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) before[j] = sum, sum += chunk * kChunk + j < token ? row[j] : 0;
      const float beside = shuffle_xor(sum, 1), across = shuffle_xor(sum + beside, 2);
      const float first = Lanes::total(terms.sums, Lanes::place(0, token)) +
                          (chunk & 1 ? beside : 0) + (chunk & 2 ? across : 0);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) row[j] = first + before[j];
      if (chunk == 0) terms.writes[token] = Lanes::total(terms.sums, Lanes::place(1, token));
    }
  }

  /// Four threads share a step.
  __device__ __forceinline__ void write_grad_gates(const Item& item, float2* parameter_sums) const {
    const PairTerms& terms = memory_.terms;
    for (int n = threadIdx.x; n < kStretch * kStretchChunks; n += Sums::kThreads) {
      const int step = n / kStretchChunks, chunk = n % kStretchChunks;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const int token = chunk * kChunk + i;
        sum += token >= step ? terms.pairs[token][step] : terms.writes[token];
      }
#pragma unroll
      for (int team = 0; team < Sums::kTeams; team += kStretchChunks) sum += terms.through[team + chunk];
      sum = wave_sum(sum, kStretchChunks);
      if (chunk > 0) continue;
      const Math::Gated& at = memory_.decays.gates[step];
      if (job_.parameter_sums) parameter_sums[step] = {sum * at.by_input, sum * at.by_log_rate};
      const Strided<4>& to = job_.grads.g;
      if (step < item.tokens)
        store_any(to, to.offset(item.row, item.step + step, item.head, 0), sum * at.by_input);
    }
  }

  __device__ __forceinline__ static void to_tiles(const ChannelPair& from,
                                                  Accumulator (&to)[kStretchChunks]) {
#pragma unroll
    for (int n = 0; n < 2 * kChunk; ++n) to[n / 8].x[element(n / 2, n % 2)] = from[n / 2][n % 2];
  }

  __device__ __forceinline__ void multiply_by_tokens() {
    ChannelPair raw[kReaders];
    Lanes::load(job_, job_.k, item_, key_head_, raw[kKeys]);
    Lanes::load(job_, job_.q, item_, key_head_, raw[kQueries]);
    Sums::for_each_pair([&](const Pair& pair, int own) {
#pragma unroll
      for (int which = 0; which < kReaders; ++which)
        SplitTile::of(dots_[own][which]).store(memory_.last.dots[pair.number], 0, which * 2 * kTile);
    });
    Accumulator grads[kReaders][kStretchChunks];
    SplitTile tokens[kReaders][kStretchChunks];
#pragma unroll
    for (int which = 0; which < kReaders; ++which) {
      to_tiles(raw[which], grads[which]);
#pragma unroll
      for (int chunk = 0; chunk < kStretchChunks; ++chunk)
        tokens[which][chunk] = SplitTile::of(grads[which][chunk]);
      to_tiles(grads_[which], grads[which]);
    }
    __syncthreads();
    // Tokens in bfloat16 have no low part.
    const auto add = [&](Accumulator& grad, const SplitTile& left, const SplitTile& right) {
      multiply_add(grad, left.high, right);
      if (!job_.is_bfloat16()) multiply_add(grad, left.low, right.high);
    };
#pragma unroll
    for (int n = 0; n < kPairs * kReaders; ++n) {
      const Pair pair(n / kReaders);
      const int which = n % kReaders, column = which * 2 * kTile;
      auto& dots = memory_.last.dots[pair.number];
      add(grads[which][pair.reader], tokens[kKeys][pair.writer],
          SplitTile::load<Read::transposed, true>(dots, 0, column));
      add(grads[kKeys][pair.writer], tokens[which][pair.reader],
          SplitTile::load<Read::plain, true>(dots, 0, column));
    }
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk; ++n) {
      const int which = n / (2 * kChunk), t = n / 2 % kChunk;
      grads_[which][t][n % 2] = grads[which][t / 4].x[element(t, n % 2)];
    }
  }

  const Job& job_;
  const Item item_;
  const int key_head_;
  Memory& memory_;
  /// The first two are sums over the value heads.
  ChannelPair grads_[kReaders] = {};
  PairTiles dots_ = {}, grams_;
};

template <int Keys>
__global__ void __launch_bounds__(Contraction<Keys>::kThreads, Keys < 128 ? 2 : 1)
    gradients_by_head(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_query_head(job, kStretch, [&](const Item& item, float2* sums, const auto& next) {
    HeadGradients<Keys>(job, item).run(sums, next);
  });
}

template <int Keys>
void start_gradients_by_head(const Context& context, const Job& job) {
  if constexpr (Keys <= kMostTensorCoreKeys) {
    constexpr size_t kBytes = sizeof(typename HeadGradients<Keys>::Memory);
    static_assert(kBytes <= kSharedBytes);
    launch_gradients<Keys>(context, gradients_by_head<Keys>, job, kBytes);
  }
}

}  // namespace polykern::kda::tensor_cores
