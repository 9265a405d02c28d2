// The gradients of q, k, g and beta with one gate a head. The decays multiply the 64 x 64 gradients
// of A and P, which then meet raw q and k in wgmmas. A gate's gradient is the sum of the terms of
// all the pairs of tokens on either side of it, each of which holds its decay. All rows are
// interleaved, so a lane's columns are one chunk.
#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/head_gate.cuh"
#include "ops/kda/sm90/gradient_block.cuh"

namespace polykern::kda::sm90 {
namespace {

class HeadGates {
 public:
  using Order = StretchOrder;
  static constexpr int kParameters = kStretch;

  struct Memory {
    struct Header : sm90::Header {
      /// Each token's own decay, and those from the stretch's start and to its end.
      float steps[kStretch], since_start[kStretch], to_end[kStretch];
      /// To each token from the end of each earlier chunk, and otherwise 0.
      float entering[kStretch][kStretchChunks];
      float2 slopes[kStretch];
      float chunk_logs[kStretchChunks];
    };

    hopper::Panels<BFloat16, kStretch, kStretch> dots[kReaders][2];
    /// The sums over the earlier value heads of a query head, and then `finish_readers`' scratch.
    float4 earlier[kComputeWarps][kReaders * 2 * kChunk / 4 * kTileLanes];
    /// Each warp's terms of the gates' gradients: of the pairs that pass over each token, of its
    /// reads of the state, of its write to the next one, and of the state that passes through.
    float pairs[kComputeWarps][kStretch], ends[kComputeWarps][2][kStretch], through[kComputeWarps];
  };

#if POLYKERN_HOPPER
  struct Earlier {};

  // What the movers do for this kind of gate.

  __device__ __forceinline__ static void describe(const Job& job, const Item& item, int token,
                                                  Memory::Header& to) {
    const int chunk = token / kChunk;
    Math::Gated gated = {};
    if (token < item.tokens)
      gated = HeadGate(job, item.row, item.step + token, item.head).with_slopes(job);
    const RunningSums logs = running_sums<kChunk>(gated.log_decay);
    if (token % kChunk == 0) to.chunk_logs[chunk] = logs.whole;
    hopper::named_barrier_sync(3, kStretch);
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

  __device__ __forceinline__ static void fetch(const Job&, const Item&, Memory&) {}
  __device__ __forceinline__ static void store(const Job&, const Task&, Memory&) {}

  __device__ __forceinline__ HeadGates(const Job& job, BlockMemory<Memory>& memory,
                                       Memory::Header& header, Sums& sums, int warp)
      : job_(job), memory_(memory), header_(header), sums_(sums), warp_(warp) {}

  __device__ __forceinline__ void run(Earlier&) {
    add_pairs();
    Part tokens[kReaders][kStretchChunks];
#pragma unroll
    for (int n = 0; n < kReaders * kStretchChunks; ++n) {
      tokens[n / 4][n % 4] =
          Part::load<Read::transposed>(memory_.tokens[n / 4], n % 4 * kTile, warp_ * kTile);
    }
    add_ends(tokens);
    sync_computers();
    multiply_by_tokens(tokens);

    Columns grads[kReaders];
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk / 4; ++n) {
      const int which = n / 8, c = n / 4 % 2, tile = n % 4;
      float* four = grads[which][c] + 4 * tile;
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = sums_.reads[which][tile].x[element(i, c)];
    }
    float4* const earlier = memory_.earlier[warp_] + tile_lane();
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
      return finish_readers(job_, grads, memory_.tokens, header_.scales, memory_.earlier, warp_);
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

  /// Scales and decays the dots, and shares them. Their products with the Gram matrix are the
  /// terms.
  __device__ __forceinline__ void add_pairs() {
    const int which = warp_ / kStretchChunks, top = warp_ % kStretchChunks * kTile;
    Tiles gram;
    hopper::start_dots(gram, memory_.tokens[which], 0, memory_.tokens[kKeys]);
    Chunk steps, by_key, passing = {};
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
        float& dot = at(sums_.dots, row, t);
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
      const SplitTile parts = SplitTile::of(sums_.dots[tile]);
      memory_.dots[which][0].store(parts.high, top, tile * kTile);
      memory_.dots[which][1].store(parts.low, top, tile * kTile);
    }
    Products::wait();
    Products::pin(gram);
    Products::publish();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Chunk before;
      float sum = 0;
#pragma unroll
      for (int t = 0; t < kChunk; ++t)
        before[t] = sum, sum += at(sums_.dots, row, t) * at(gram, row, t);
      const float first = running_sums<kStretchChunks>(sum).before;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        if (t <= own[row]) passing[t] += first + before[t];
      }
    }
    sum_over_rows(passing);
    store_pairs<2>(memory_.pairs[warp_] + Order::first_token() + 2 * tile_row(0), passing);
  }

  /// The reads of the state before the stretch, and the writes to the one after it. The keys'
  /// gradients take in the writes'.
  __device__ __forceinline__ void add_ends(const Part (&tokens)[kReaders][kStretchChunks]) {
    float terms[2 * kChunk] = {};
#pragma unroll
    for (int tile = 0; tile < kStretchChunks; ++tile) {
      const int first = Order::first_token() + 4 * tile;
      float by_reader[kReaders][4], since_start[4], to_end[4];
      load_pairs<4>(header_.scales.by_reader[kKeys] + first, by_reader[kKeys]);
      load_pairs<4>(header_.scales.by_reader[kQueries] + first, by_reader[kQueries]);
      load_pairs<4>(header_.since_start + first, since_start);
      load_pairs<4>(header_.to_end + first, to_end);
      const Accumulator k = tokens[kKeys][tile].as_accumulator();
      const Accumulator q = tokens[kQueries][tile].as_accumulator();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int t = n / 2, i = element(t, n % 2);
        float &by_key = sums_.reads[kKeys][tile].x[i], &by_query = sums_.reads[kQueries][tile].x[i];
        by_key *= by_reader[kKeys][t] * since_start[t];
        by_query *= by_reader[kQueries][t] * since_start[t];
        const float by_write = sums_.writes[tile].x[i] * (-by_reader[kKeys][t] * to_end[t]);
        terms[4 * tile + t] += k.x[i] * by_key, terms[4 * tile + t] += q.x[i] * by_query;
        terms[kChunk + 4 * tile + t] += k.x[i] * by_write;
        by_key += by_write;
      }
    }
    sum_over_rows(terms);
    const int row = tile_row(0);
    store_pairs<4>(memory_.ends[warp_][row / 4] + Order::first_token() + row % 4 * 4, terms);
    const float through = wave_sum(sums_.through[0] + sums_.through[1], kTileLanes);
    if (tile_lane() == 0) memory_.through[warp_] = through * header_.since_start[kStretch - 1];
  }

  /// A step passes the reads from it on, and the writes before it. Each lane has two steps.
  __device__ __forceinline__ void write_grad_gates() const {
    const int first = 2 * tile_lane();
    float sums[2] = {}, reads[2] = {}, writes[2] = {};
#pragma unroll 4
    for (int warp = 0; warp < kComputeWarps; ++warp) {
      const auto add = [&](float (&to)[2], const float* terms) {
        const float2 two = *reinterpret_cast<const float2*>(terms + first);
        to[0] += two.x, to[1] += two.y;
      };
      add(sums, memory_.pairs[warp]), add(reads, memory_.ends[warp][0]),
          add(writes, memory_.ends[warp][1]);
      sums[0] += memory_.through[warp], sums[1] += memory_.through[warp];
    }
    const float others = running_sums<kTileLanes>(reads[0] + reads[1]).after +
                         running_sums<kTileLanes>(writes[0] + writes[1]).before;
    sums[0] += others + (reads[0] + reads[1]), sums[1] += others + (writes[0] + reads[1]);
    const Task& task = header_.task;
    const Strided<4>& to = job_.grads.g;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 slopes = header_.slopes[first + i];
      if (job_.parameter_sums)
        task.parameter_sums[first + i] = {sums[i] * slopes.x, sums[i] * slopes.y};
      if (first + i < task.tokens)
        store_any(to, to.offset(task.row, task.step + first + i, task.head, 0), sums[i] * slopes.x);
    }
  }

  __device__ __forceinline__ void multiply_by_tokens(Part (&tokens)[kReaders][kStretchChunks]) {
    Products::pin(sums_.reads[kKeys]), Products::pin(sums_.reads[kQueries]);
    Products::pin(tokens[kKeys]), Products::pin(tokens[kQueries]);
    Products::begin();
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kStretchChunks; ++n) {
      const int which = n % kReaders, step = n / kReaders % kStretchChunks;
      const auto& dots = memory_.dots[which][n / (kReaders * kStretchChunks)];
      hopper::wgmma<BFloat16, kStretchChunks>(sums_.reads[which], tokens[kKeys][step].words,
                                              dots.k_major() + dots.k_major_offset(step));
      hopper::wgmma<BFloat16, kStretchChunks>(sums_.reads[kKeys], tokens[which][step].words,
                                              dots.mn_major() + dots.mn_major_offset(step));
    }
    Products::group();
    if (warp_ == 0) write_grad_gates();
    if (warp_ == 1) write_grad_beta(job_, header_);
    Products::wait();
    Products::pin(sums_.reads[kKeys]), Products::pin(sums_.reads[kQueries]);
  }

  const Job& job_;
  BlockMemory<Memory>& memory_;
  Memory::Header& header_;
  Sums& sums_;
  const int warp_;
#endif
};

}  // namespace

void start_gradients_by_head(const Context& context, const Job& job) {
  launch_gradients<HeadGates>(context, job);
}

}  // namespace polykern::kda::sm90
