// The gradients of q, k, v, g and beta with one gate a head, from the two scans' residuals and
// checkpoints. A block takes one stretch of one query head, value head by value head.
//
// The decays multiply contraction.cuh's 64 x 64 gradients of P and A. Those are summed over the
// value heads, and then meet raw q and k once, on tensor cores. A gate's gradient is the sum of the
// terms of all the pairs of tokens on either side of it, each of which holds its decay.
#pragma once

#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/gpu/tensor_cores/gradient_blocks.cuh"
#include "ops/kda/gpu/tensor_cores/head_gate.cuh"

namespace polykern::kda::tensor_cores {

template <int Keys>
class HeadGradients {
  using Sums = StreamedContraction<Keys>;
  using Lanes = ChannelPairs<Keys, Holding::tiles>;

  struct Decays {
    float steps[kStretch], since_start[kStretch], to_end[kStretch];  // Within each chunk.
    float within[kStretchChunks][kChunk][kChunk];                    // From a column to a row.
    Math::Gated gates[kStretch];
  };

  struct alignas(16) PairTerms {
    float pairs[kReaders][kStretch][kStretch + 4];
    typename Lanes::TeamSums sums;
    float writes[kStretch], through[Sums::kTeams];
  };

  struct Last {
    Padded<BFloat16, kChunk, kReaders * 2 * kTile> dots[kPairs];
    typename Lanes::TeamSums sums;
  };

  union Later {
    PairTerms terms;
    Last last;
  };
  struct alignas(16) Lasting {
    StretchScales scales;
    Decays decays;
  };

 public:
  /// The Gram matrices are parked, and the sums over value heads.
  using Memory = GradientMemory<Sums, Later, Lasting, 4 + 4 * Sums::kOwnDots, Keys == 128>;

  __device__ __forceinline__ HeadGradients(const Job& job, const Item& item)
      : job_(job), item_(item), memory_(Memory::lasting(job)), parked_(Memory::parked(job)) {}

  __device__ __forceinline__ void run(float2* parameter_sums) {
#pragma unroll 1
    for (int member = 0; member < job_.group; ++member, parameter_sums += kStretch) {
      const Item item(job_, item_, item_.head + member);
      Sums sums(job_, item);
      sums.start();
      if (threadIdx.x < kStretch) set_decays(item);
      if (threadIdx.x >= Sums::kThreads - kStretch)
        sums.set_scales(threadIdx.x % kStretch, memory_.scales);
      if (member == 0) find_grams();
      sums.run(memory_.scales);
      Lanes::load(job_, item_, tokens_);
      add_pairs(sums, member > 0);
      add_ends(sums, member > 0);
      __syncthreads();
      sum_rows();
      __syncthreads();
      write_grad_gates(item, parameter_sums);
      __syncthreads();
    }
    ChannelPair grads[kReaders];
    multiply_by_tokens(grads);
    Lanes::pass_norms(job_, tokens_, grads, memory_.scales, Memory::later().last.sums);
    Lanes::store(job_, job_.grads.k, item_, item_.head / job_.group, grads[kKeys]);
    Lanes::store(job_, job_.grads.q, item_, item_.head / job_.group, grads[kQueries]);
  }

 private:
  /// The places of the parked tiles: those of the gradients of k and q, the Gram matrices, and the
  /// gradients of those.
  __device__ __forceinline__ static int grad_place(int which, int chunk) {
    return (which * kStretchChunks + chunk) * 8;
  }
  __device__ __forceinline__ static int gram_place(int own, int writer) {
    return grad_place(kReaders + own, writer);
  }
  __device__ __forceinline__ static int dots_place(int own, int writer) {
    return gram_place(Sums::kOwnDots + own, writer);
  }

  __device__ __forceinline__ Accumulator parked_tile(int place) {
    Accumulator tile;
    parked_.get(place, tile.x, 8);
    return tile;
  }
  __device__ __forceinline__ void park(int place, Accumulator tile, bool add = false) {
    if (add) tile += parked_tile(place);
    parked_.put(place, tile.x, 8);
  }

  /// By a thread for each token.
  __device__ __forceinline__ void set_decays(const Item& item) const {
    Decays& to = memory_.decays;
    const int token = threadIdx.x, chunk = token / kChunk, own = token % kChunk;
    Math::Gated gated = {};
    if (token < item.tokens)
      gated = HeadGate(job_, item.row, item.step + token, item.head).with_slopes(job_);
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
  __device__ __forceinline__ void add_ends(Sums& sums, bool add) {
    ChannelPair raw[kReaders];
    Lanes::unpack(job_, tokens_, raw);
    float terms[2 * kChunk] = {};
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      const float earlier = whole(0, chunk), later = whole(chunk + 1, kStretchChunks);
      Accumulator grads[kReaders];
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int t = chunk * 4 + n / 2, c = n % 2, i = element(t, c);
        const int token = Lanes::first_token() + Lanes::after_first(t);
        const float before = memory_.decays.since_start[token] * earlier;
        const float by_query = sums.reads[kQueries][chunk].x[i] * before;
        const float by_key = sums.reads[kKeys][chunk].x[i] * before;
        const float by_write = sums.writes[chunk].x[i] * (memory_.decays.to_end[token] * later);
        terms[t] += raw[kQueries][t][c] * by_query + raw[kKeys][t][c] * by_key;
        terms[kChunk + t] += raw[kKeys][t][c] * by_write;
        grads[kQueries].x[i] = by_query, grads[kKeys].x[i] = by_key + by_write;
      }
      park(grad_place(kKeys, chunk), grads[kKeys], add);
      park(grad_place(kQueries, chunk), grads[kQueries], add);
    }
    Lanes::sum_over_channels(terms, Memory::later().terms.sums);
    const float sum =
        wave_sum(sums.through[0] + sums.through[1], kTileLanes) * whole(0, kStretchChunks);
    if (tile_lane() == 0) Memory::later().terms.through[tile_team()] = sum;
  }

  __device__ __forceinline__ void find_grams() {
    const auto source = [&](const Strided<4>& tensor, int chunk) {
      return TokenRows::Source(job_, tensor, item_.row, item_.step + chunk * kChunk,
                               item_.tokens - chunk * kChunk, item_.head / job_.group);
    };
    const TokenRows::Source keys = source(job_.k, 0);
#pragma unroll
    for (int own = 0; own < Sums::kOwnDots; ++own) {
      const auto readers =
          source(Sums::own_reader(own) == kKeys ? job_.k : job_.q, Sums::own_chunk());
      Tiles grams = {};
#pragma unroll 1
      for (int first = 0; first < job_.key_size; first += kSlab) {
        const int second = first + TokenRows::kChannels;
        const TokenRows rows[] = {{readers, 0, first},       {readers, 0, second},
                                  {keys, 0, first},          {keys, 0, second},
                                  {keys, kChunk, first},     {keys, kChunk, second},
                                  {keys, 2 * kChunk, first}, {keys, 2 * kChunk, second},
                                  {keys, 3 * kChunk, first}, {keys, 3 * kChunk, second}};
        with_input_type(job_, [&]<class T>(T) {
#pragma unroll
          for (int n = 0; n < 2 * kStretchChunks; ++n)
            rows[n / 4].template add_dots<T>(grams[n % 4], rows[2 + n % 4 * 2 + n / 4]);
        });
      }
#pragma unroll
      for (int writer = 0; writer < kStretchChunks; ++writer)
        park(gram_place(own, writer), grams[writer]);
    }
  }

  __device__ __forceinline__ void add_pairs(Sums& sums, bool add) {
    const Decays& decays = memory_.decays;
    Sums::for_each_dots([&](int own, int writer) {
      const int reader = Sums::own_chunk(), which = Sums::own_reader(own);
      const float between = whole(writer + 1, reader);
      Accumulator grads = sums.dots[own][writer], terms = parked_tile(gram_place(own, writer));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = reader * kChunk + tile_row(i), column = writer * kChunk + tile_column(i);
        const float decay = reader == writer
                                ? decays.within[writer][tile_row(i)][tile_column(i)]
                                : decays.since_start[row] * between * decays.to_end[column];
        // A query reads its own token's write, and a key does not.
        grads.x[i] = column < row + which ? grads.x[i] * decay : 0;
        terms.x[i] *= grads.x[i];
      }
      park(dots_place(own, writer), grads, add);
      terms.store(FloatRows{Memory::later().terms.pairs[which][0], kStretch + 4}, reader * kChunk,
                  writer * kChunk);
    });
  }

  /// Leaves at [i][t] what token i reads from the state and from the tokens before t. Four threads
  /// share a row.
  __device__ __forceinline__ void sum_rows() const {
    PairTerms& terms = Memory::later().terms;
#pragma unroll 1
    for (int n = threadIdx.x; n < kStretch * kStretchChunks; n += Sums::kThreads) {
      const int token = n / kStretchChunks, chunk = n % kStretchChunks;
      float row[kReaders][kChunk], before[kChunk], sum = 0;
#pragma unroll
      for (int j = 0; j < kReaders * kChunk; j += 4)
        load_pairs<4>(&terms.pairs[j / kChunk][token][chunk * kChunk + j % kChunk],
                      &row[j / kChunk][j % kChunk]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j)
        before[j] = sum, sum += chunk * kChunk + j < token ? row[0][j] + row[1][j] : 0;
      const float beside = shuffle_xor(sum, 1), across = shuffle_xor(sum + beside, 2);
      const float first = Lanes::total(terms.sums, Lanes::place(0, token)) +
                          (chunk & 1 ? beside : 0) + (chunk & 2 ? across : 0);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) before[j] += first;
#pragma unroll
      for (int j = 0; j < kChunk; j += 4)
        store_pairs<4>(&terms.pairs[0][token][chunk * kChunk + j], before + j);
      if (chunk == 0) terms.writes[token] = Lanes::total(terms.sums, Lanes::place(1, token));
    }
  }

  /// Four threads share a step.
  __device__ __forceinline__ void write_grad_gates(const Item& item, float2* parameter_sums) const {
    const PairTerms& terms = Memory::later().terms;
#pragma unroll 1
    for (int n = threadIdx.x; n < kStretch * kStretchChunks; n += Sums::kThreads) {
      const int step = n / kStretchChunks, chunk = n % kStretchChunks;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const int token = chunk * kChunk + i;
        sum += token >= step ? terms.pairs[0][token][step] : terms.writes[token];
      }
#pragma unroll
      for (int team = 0; team < Sums::kTeams; team += kStretchChunks)
        sum += terms.through[team + chunk];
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

  __device__ __forceinline__ void multiply_by_tokens(ChannelPair (&results)[kReaders]) {
    ChannelPair raw[kReaders];
    Lanes::unpack(job_, tokens_, raw);
    Sums::for_each_dots([&](int own, int writer) {
      SplitTile::of(parked_tile(dots_place(own, writer)))
          .store(Memory::later().last.dots[pair_of(Sums::own_chunk(), writer)], 0,
                 Sums::own_reader(own) * 2 * kTile);
    });
    Accumulator grads[kReaders][kStretchChunks];
    SplitTile tokens[kReaders][kStretchChunks];
#pragma unroll
    for (int which = 0; which < kReaders; ++which) {
      to_tiles(raw[which], grads[which]);
#pragma unroll
      for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
        tokens[which][chunk] = SplitTile::of(grads[which][chunk]);
        grads[which][chunk] = parked_tile(grad_place(which, chunk));
      }
    }
    __syncthreads();
    const auto add_all = [&](const auto& add) {
#pragma unroll
      for (int n = 0; n < kStretchChunks * kStretchChunks * kReaders; ++n) {
        const int reader = n / kReaders / kStretchChunks, writer = n / kReaders % kStretchChunks;
        const int which = n % kReaders, column = which * 2 * kTile;
        if (writer > reader) continue;
        auto& dots = Memory::later().last.dots[pair_of(reader, writer)];
        add(grads[which][reader], tokens[kKeys][writer],
            SplitTile::load<Read::transposed, true>(dots, 0, column));
        add(grads[kKeys][writer], tokens[which][reader],
            SplitTile::load<Read::plain, true>(dots, 0, column));
      }
    };
    add_all([](Accumulator& grad, const SplitTile& left, const SplitTile& right) {
      multiply_add(grad, left.high, right);
    });
    // Tokens in bfloat16 have no low part.
    if (!job_.is_bfloat16()) {
      add_all([](Accumulator& grad, const SplitTile& left, const SplitTile& right) {
        multiply_add(grad, left.low, right.high);
      });
    }
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk; ++n) {
      const int which = n / (2 * kChunk), t = n / 2 % kChunk;
      results[which][t][n % 2] = grads[which][t / 4].x[element(t, n % 2)];
    }
  }

  const Job& job_;
  const Item item_;
  Lasting& memory_;
  typename Lanes::RawTokens tokens_;
  typename Memory::Parked parked_;
};

template <int Keys>
__global__ void __launch_bounds__(Contraction<Keys>::kThreads,
                                  HeadGradients<Keys>::Memory::kResident)
    gradients_by_head(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_query_head(job, kStretch, [&](const Item& item, float2* sums) {
    HeadGradients<Keys>(job, item).run(sums);
  });
}

template <int Keys>
void start_gradients_by_head(const Context& context, const Job& job) {
  if constexpr (Keys <= kMostTensorCoreKeys)
    HeadGradients<Keys>::Memory::launch(context, gradients_by_head<Keys>, job);
}

}  // namespace polykern::kda::tensor_cores
