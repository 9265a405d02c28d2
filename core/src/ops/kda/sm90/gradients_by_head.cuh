// The gradients of q, k, g and beta with one gate a head. The decays multiply the 64 x 64 gradients
// of A and P, which then meet raw q and k in wgmmas. A gate's gradient is the sum of the terms of
// all the pairs of tokens on either side of it, each of which holds its decay. All rows are
// interleaved, so a lane's columns are one chunk.
#pragma once

#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/head_gate.cuh"
#include "ops/kda/sm90/gradient_block.cuh"

namespace polykern::kda::sm90 {

template <int Size>
class HeadGates {
  using Crew = sm90::Crew<Size>;
  static constexpr int kWarps = Crew::kWarps;

 public:
  using Order = StretchOrder;
  static constexpr int kSize = Size, kParameters = kStretch;

  struct Header : sm90::Header {
    /// Each token's own decay, and those from the stretch's start and to its end.
    float steps[kStretch], since_start[kStretch], to_end[kStretch];
    /// To each token from the end of each earlier chunk, and otherwise 0.
    float entering[kStretch][kStretchChunks];
    float2 slopes[kStretch];
    float chunk_logs[kStretchChunks];
  };
  struct Dots {
    Matrix<kStretch, kStretch> parts[kReaders][2];
  };
  struct Own {
    /// The sums over the earlier value heads of a query head, and then `finish_readers`' scratch.
    float4 earlier[kWarps][kReaders * 2 * kChunk / 4 * kTileLanes];
    /// Each warp's terms of the gates' gradients: of the pairs that pass over each token, of its
    /// reads of the state, of its write to the next one, and of the state that passes through.
    float pairs[kWarps][kStretch], ends[kWarps][2][kStretch], through[kWarps];
  };

#if POLYKERN_HOPPER
  struct Earlier {};

  // What the movers do for this kind of gate.

  class Describer {
   public:
    __device__ __forceinline__ Describer(const Job& job, const Item& item, int token)
        : gate_(job, item.row, item.step + lesser(token, item.tokens - 1), item.head) {}

    __device__ __forceinline__ void write(const Job& job, int token, bool present,
                                          Header& to) const {
      const int chunk = token / kChunk;
      const Math::Gated gated = present ? gate_.with_slopes(job) : Math::Gated{};
      const RunningSums logs = running_sums<kChunk>(gated.log_decay);
      if (token % kChunk == 0) to.chunk_logs[chunk] = logs.whole;
      Crew::sync_describers();
      float before = logs.before + gated.log_decay, after = logs.after;
#pragma unroll
      for (int other = kStretchChunks - 1; other >= 0; --other) {
        to.entering[token][other] = other < chunk ? ScalarMath::exp(before) : 0;
        if (other < chunk) before += to.chunk_logs[other];
        if (other > chunk) after += to.chunk_logs[other];
      }
      to.steps[token] = ScalarMath::exp(gated.log_decay);
      to.since_start[token] = ScalarMath::exp(before), to.to_end[token] = ScalarMath::exp(after);
      to.slopes[token] = {gated.by_input, gated.by_log_rate};
    }

   private:
    HeadGate gate_;
  };

  __device__ __forceinline__ static void fetch(const Job&, const Task&, Own&) {}
  __device__ __forceinline__ static void store(const Job&, const Task&, Own&) {}

  __device__ __forceinline__ static void write_sums(const Job& job, const Header& header,
                                                    const Own& own, int warp) {
    if (warp == 0) write_grad_beta(job, header);
    if (warp == Crew::kMovers / kTileLanes - 1) write_grad_gates(job, header, own);
  }

  /// A step passes the reads from it on, and the writes before it. Each lane of one warp has two
  /// steps.
  __device__ __forceinline__ static void write_grad_gates(const Job& job, const Header& header,
                                                          const Own& own) {
    const int first = 2 * tile_lane();
    float sums[2] = {}, reads[2] = {}, writes[2] = {};
#pragma unroll 4
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto add = [&](float (&to)[2], const float* terms) {
        const float2 two = *reinterpret_cast<const float2*>(terms + first);
        to[0] += two.x, to[1] += two.y;
      };
      add(sums, own.pairs[warp]), add(reads, own.ends[warp][0]), add(writes, own.ends[warp][1]);
      sums[0] += own.through[warp], sums[1] += own.through[warp];
    }
    const float others = running_sums<kTileLanes>(reads[0] + reads[1]).after +
                         running_sums<kTileLanes>(writes[0] + writes[1]).before;
    sums[0] += others + (reads[0] + reads[1]), sums[1] += others + (writes[0] + reads[1]);
    const Task& task = header.task;
    const Strided<4>& to = job.grads.g;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 slopes = header.slopes[first + i];
      if (job.parameter_sums)
        task.parameter_sums[first + i] = {sums[i] * slopes.x, sums[i] * slopes.y};
      if (first + i < task.tokens)
        store_any(to, to.offset(task.row, task.step + first + i, task.head, 0), sums[i] * slopes.x);
    }
  }

  __device__ __forceinline__ HeadGates(const Job& job, CrewMemory<HeadGates>& memory,
                                       Header& header, Sums<Size>& sums, int warp)
      : job_(job), memory_(memory), header_(header), sums_(sums), warp_(warp) {}

  __device__ __forceinline__ void run(Columns (&grads)[kReaders]) {
    hopper::fence_async_proxy();
    add_ends();
    Chunk passing = {};
#pragma unroll
    for (int own = 0; own < sums_.kOwnDots; ++own) add_pairs(own, passing);
    sum_over_rows(passing);
    store_pairs<2>(memory_.own.pairs[warp_] + Order::first_token() + 2 * tile_row(0), passing);
    multiply_by_tokens();
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk / 4; ++n) {
      const int which = n / 8, c = n / 4 % 2, tile = n % 4;
      float* four = grads[which][c] + 4 * tile;
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = sums_.reads[which][tile].x[element(i, c)];
    }
  }

  __device__ __forceinline__ void finish(Columns (&grads)[kReaders], Earlier&) const {
    float4* const earlier = memory_.own.earlier[warp_] + tile_lane();
    float* const each = &grads[0][0][0];
    if (!header_.task.first) {
#pragma unroll
      for (int n = 0; n < kReaders * 2 * kChunk / 4; ++n) {
        const float4 four = earlier[n * kTileLanes];
        each[4 * n] += four.x, each[4 * n + 1] += four.y;
        each[4 * n + 2] += four.z, each[4 * n + 3] += four.w;
      }
    }
    if (header_.task.last)
      return finish_readers(job_, grads, memory_.tokens, header_.scales, memory_.own.earlier,
                            warp_);
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk / 4; ++n)
      store_pairs<4>(&earlier[n * kTileLanes].x, each + 4 * n);
  }

 private:
  using Products = PanelProducts;
  using Chunk = float[kChunk];

  __device__ __forceinline__ static void load_chunk(const float* by_token, Chunk& to) {
#pragma unroll
    for (int t = 0; t < kChunk; t += 4) load_pairs<4>(by_token + Order::first_token() + t, to + t);
  }
  /// Token `t` of this lane's chunk, in one of its two rows.
  __device__ __forceinline__ static float& at(Tiles& tiles, int row, int t) {
    return tiles[t / 4].x[element(t % 4, row)];
  }

  /// With a row for each of this warp's channels.
  __device__ __forceinline__ Part load_tokens(int which, int tile) const {
    return Part::load<Read::transposed>(memory_.tokens[which], tile * kTile, warp_ * kTile);
  }

  /// Scales and decays the dots, and shares them. Their products with the Gram matrix are the
  /// terms.
  __device__ __forceinline__ void add_pairs(int own_dots, Chunk& passing) {
    Tiles& dots = sums_.dots[own_dots];
    const int which = sums_.reader_of(warp_, own_dots), top = warp_ % kStretchChunks * kTile;
    Tiles gram;
    hopper::start_dots(gram, memory_.tokens[which], 0, memory_.tokens[kKeys]);
    Chunk steps, by_key;
    load_chunk(header_.steps, steps), load_chunk(header_.scales.by_reader[kKeys], by_key);
    int own[2];  // Each row's token, counted from this lane's first.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = Order::token(top + tile_row(2 * row));
      own[row] = token - Order::first_token();
      const float by_row = -header_.scales.by_reader[which][token];
      // A query reads its own token's write, and a key does not.
      const float by_own = which == kQueries ? by_row : 0;
      float decay = header_.entering[token][tile_lane() % 4] * by_row, diagonal = 0;
#pragma unroll
      for (int t = kChunk - 1; t >= 0; --t) {
        float& dot = at(dots, row, t);
        const bool meets = t == own[row];
        diagonal = meets ? dot : diagonal;
        dot = dot * by_key[t] * (meets ? by_own : decay);
        decay = (meets ? by_row : decay) * steps[t];
      }
      // Beta's gradient is the diagonal of dA.
      if (which == kKeys && token / kChunk == tile_lane() % 4) header_.grad_betas[token] = diagonal;
    }
#pragma unroll
    for (int tile = 0; tile < kStretchChunks; ++tile) {
      const SplitTile parts = SplitTile::of(dots[tile]);
      memory_.dots().parts[which][0].store(parts.high, top, tile * kTile);
      memory_.dots().parts[which][1].store(parts.low, top, tile * kTile);
    }
    Products::wait();
    Products::pin(gram);
    Products::publish();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Chunk before;
      float sum = 0;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) before[t] = sum, sum += at(dots, row, t) * at(gram, row, t);
      const float first = running_sums<kStretchChunks>(sum).before;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        if (t <= own[row]) passing[t] += first + before[t];
      }
    }
  }

  /// The reads of the state before the stretch, and the writes to the one after it. The keys'
  /// gradients take in the writes'.
  __device__ __forceinline__ void add_ends() {
#pragma unroll
    for (int end = 0; end < kDirections; ++end) {
      Chunk terms = {};
#pragma unroll
      for (int n = 0; n < (end ? 1 : kReaders) * kStretchChunks; ++n) {
        const int which = n / kStretchChunks, tile = n % kStretchChunks;
        float scales[4], decays[4];
        load_pairs<4>(header_.scales.by_reader[which] + Order::first_token() + 4 * tile, scales);
        load_pairs<4>(
            (end ? header_.to_end : header_.since_start) + Order::first_token() + 4 * tile, decays);
        const Accumulator raw = load_tokens(which, tile).as_accumulator();
#pragma unroll
        for (int m = 0; m < 8; ++m) {
          const int t = m / 2, i = element(t, m % 2);
          float& grad = sums_.reads[which][tile].x[i];
          const float own = (end ? -sums_.writes[tile].x[i] : grad) * (scales[t] * decays[t]);
          terms[4 * tile + t] += raw.x[i] * own;
          grad = end ? grad + own : own;
        }
      }
      sum_over_rows(terms);
      store_pairs<2>(memory_.own.ends[warp_][end] + Order::first_token() + 2 * tile_row(0), terms);
    }
    const float through = wave_sum(sums_.through[0] + sums_.through[1], kTileLanes);
    if (tile_lane() == 0) memory_.own.through[warp_] = through * header_.since_start[kStretch - 1];
  }

  __device__ __forceinline__ void multiply_by_tokens() {
    Part tokens[kReaders][kStretchChunks];
#pragma unroll
    for (int n = 0; n < kReaders * kStretchChunks; ++n)
      tokens[n / 4][n % 4] = load_tokens(n / 4, n % 4);
    Crew::sync_computers();
    Products::pin(sums_.reads[kKeys]), Products::pin(sums_.reads[kQueries]);
    Products::pin(tokens[kKeys]), Products::pin(tokens[kQueries]);
    Products::begin();
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kStretchChunks; ++n) {
      const int which = n % kReaders, step = n / kReaders % kStretchChunks;
      const auto& dots = memory_.dots().parts[which][n / (kReaders * kStretchChunks)];
      hopper::wgmma<BFloat16, kStretchChunks>(sums_.reads[which], tokens[kKeys][step].words,
                                              dots.k_major() + dots.k_major_offset(step));
      hopper::wgmma<BFloat16, kStretchChunks>(sums_.reads[kKeys], tokens[which][step].words,
                                              dots.mn_major() + dots.mn_major_offset(step));
    }
    Products::group();
    Products::wait();
    Products::pin(sums_.reads[kKeys]), Products::pin(sums_.reads[kQueries]);
  }

  const Job& job_;
  CrewMemory<HeadGates>& memory_;
  Header& header_;
  Sums<Size>& sums_;
  const int warp_;
#endif
};

template <int Size>
void start_gradients_by_head(const Context& context, const Job& job) {
  launch_gradients<HeadGates<Size>>(context, job);
}

}  // namespace polykern::kda::sm90
