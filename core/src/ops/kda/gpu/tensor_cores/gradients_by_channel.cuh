// The gradients of q, k, v, g and beta with a gate for each channel, from the two scans' residuals
// and checkpoints. A block takes one stretch of one query head, value head by value head.
//
// After contraction.cuh's sums, each team finishes its own 16 channels. Pairs of different chunks
// go on tensor cores, by Horner's rule over the chunks' decays. Pairs within a chunk go in float32,
// with a lane for each chunk and two channels.
#pragma once

#include "ops/kda/gpu/tensor_cores/parked_tokens.cuh"
#include "ops/kda/gpu/tensor_cores/within_chunk.cuh"

namespace polykern::kda::tensor_cores {

template <int Keys>
class ChannelGradients {
  using Sums = StreamedContraction<Keys>;
  using Tokens = ParkedTokens<Keys>;
  using Lanes = ChannelPairs<Keys, Holding::chunk>;
  static constexpr int kLast = kStretchChunks - 1;

  struct Later {
    Padded<BFloat16, kChunk, kReaders * 2 * kTile> between[kPairs - kStretchChunks];
    WithinChunk within[kStretchChunks];
    float4 trades[Sums::kTeams][4][kTileLanes + 1];
    typename Lanes::TeamSums sums;
  };

 public:
  using Memory = GradientMemory<Sums, Later, StretchScales, Tokens::kGroups, (Keys <= 128)>;

  __device__ __forceinline__ ChannelGradients(const Job& job, const Item& item)
      : job_(job), item_(item), sums_(job, item), tokens_(job, item, &Memory::lasting(job) + 1) {}

  /// Leaves the gradients of k and q in `grads`, and writes the others.
  __device__ __forceinline__ void run(ChannelPair (&grads)[kReaders], float2* parameter_sums) {
    sums_.start();
    tokens_.fetch();
    const GateParameters<2> parameters(job_, item_.head, Lanes::channel());
    if (threadIdx.x < kStretch) sums_.set_scales(threadIdx.x, Memory::lasting(job_));
    const Gates<2> gates(job_, parameters);
    sums_.run(Memory::lasting(job_));
    tokens_.wait();

    store_dots();
    turn_into_decays(gates);
    __syncthreads();
    float by_decay[2];
    add_between_chunks(by_decay);
    add_within_chunks(gates, by_decay, grads, parameter_sums);
  }

  __device__ __forceinline__ void write(ChannelPair (&grads)[kReaders]) {
    typename Lanes::RawTokens tokens;
    tokens_.get(kKeys, tokens[kKeys]), tokens_.get(kQueries, tokens[kQueries]);
    Lanes::pass_norms(job_, tokens, grads, Memory::lasting(job_), Memory::later().sums);
    tokens_.write_readers(grads);
  }

 private:
  __device__ __forceinline__ bool has_wide_gates() const { return job_.g.dtype == DType::float32; }

  __device__ __forceinline__ void read_tokens(Reader which, ChannelPair& to) {
    uint32_t words[kChunk];
    tokens_.get(which, words);
    unpack_pairs(job_.is_bfloat16(), words, &to[0][0]);
  }

  /// One channel of a group of pairs.
  __device__ __forceinline__ void read_column(int group, DType dtype, int c, Column& to) {
    uint32_t words[kChunk];
    tokens_.get(group, words);
    const auto all = [&](const auto& convert) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) to[t] = convert(words[t]);
    };
    if (dtype == DType::bfloat16) {
      all([&](uint32_t word) { return __uint_as_float(pick_bytes(word, 0, c ? 0x3244 : 0x1044)); });
    } else {
      all([&](uint32_t word) { return to_float(float16_of_bits(word >> 16 * c)); });
    }
  }

  __device__ __forceinline__ void read_gates(int c, Column& to) {
    if (!has_wide_gates()) return read_column(kGateGroup, job_.g.dtype, c, to);
    tokens_.get_wide_gates(c, to);
  }

  __device__ __forceinline__ auto& between(int reader, int writer) const {
    return Memory::later().between[pair_of(reader - 1, writer)];
  }
  __device__ __forceinline__ int own_tokens() const { return item_.tokens - Lanes::first_token(); }

  __device__ __forceinline__ void store_dots() {
    Sums::for_each_dots([&](int own, int writer) {
      const int reader = Sums::own_chunk(), which = Sums::own_reader(own);
      const Accumulator tile = sums_.dots[own][writer];
      if (writer < kLast && writer < reader)
        return SplitTile::of(tile).store(between(reader, writer), 0, which * 2 * kTile);
      Memory::later().within[writer].store(which, tile);
    });
  }

  __device__ __forceinline__ void turn_into_decays(const Gates<2>& gates) {
#pragma unroll 1
    for (int c = 0; c < 2; ++c) {
      Column raw;
      read_gates(c, raw);
      const Gates<1> own = gates.of_channel(c);
#pragma unroll
      for (int t = 0; t < kChunk; ++t) decays_[t][0] = decays_[t][1];
      with_gate(job_.gate, [&](auto gate) {
#pragma unroll
        for (int t = 0; t < kChunk; ++t)
          decays_[t][1] = fast_exp2(own.template log2_decay<gate()>(job_, raw[t], 0));
      });
    }
    if (item_.tokens == kStretch) return;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t >= own_tokens()) decays_[t][0] = decays_[t][1] = 1;
    }
  }

  /// Element n of lane c becomes element c of lane n, among each four lanes.
  __device__ __forceinline__ void trade(float4 (&fours)[4]) const {
    auto& own = Memory::later().trades[tile_team()];
    sync_wave();
#pragma unroll
    for (int n = 0; n < 4; ++n) own[n][tile_lane()] = fours[n];
    sync_wave();
#pragma unroll
    for (int n = 0; n < 4; ++n) fours[n] = own[tile_lane() % 4][(tile_lane() & ~3) + n];
  }

  __device__ __forceinline__ void to_tiles(const ChannelPair& from, Tiles& to) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      float4 fours[4];
#pragma unroll
      for (int n = 0; n < 4; ++n)
        fours[n] = {from[2 * n][c], from[2 * n + 1][c], from[2 * n + 8][c], from[2 * n + 9][c]};
      trade(fours);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float* x = to[n].x + 2 * c;
        x[0] = fours[n].x, x[1] = fours[n].y, x[4] = fours[n].z, x[5] = fours[n].w;
      }
    }
  }

  /// One channel's half of four tiles.
  using Fours = float4[kStretchChunks];

  __device__ __forceinline__ static void take_half(const Tiles& from, int c, Fours& to) {
#pragma unroll
    for (int n = 0; n < kStretchChunks; ++n) {
      const float* x = from[n].x + 2 * c;
      to[n] = {x[0], x[1], x[4], x[5]};
    }
  }

  __device__ __forceinline__ void to_column(Fours& fours, Column& to) const {
    trade(fours);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      to[2 * n] = fours[n].x, to[2 * n + 1] = fours[n].y;
      to[2 * n + 8] = fours[n].z, to[2 * n + 9] = fours[n].w;
    }
  }

  __device__ __forceinline__ static float dot(const Accumulator& a, const Accumulator& b, int c) {
    const float *x = a.x + 2 * c, *y = b.x + 2 * c;
    return x[0] * y[0] + x[1] * y[1] + x[4] * y[4] + x[5] * y[5];
  }

  __device__ __forceinline__ void decay(Accumulator& tile, int chunk) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.x[i] *= wholes_[chunk][i / 2 % 2];
  }

  /// Adds what passes over the whole of `first` and the later chunks before `end`, from the state
  /// or a write before them to a read or a gradient after them.
  __device__ __forceinline__ void add_passing(float term, int c, int first, int end) {
#pragma unroll
    for (int chunk = 1; chunk < kStretchChunks; ++chunk) {
      if (chunk > first && chunk < end) term *= wholes_[chunk][c];
    }
    passing_[first][c] += term;
  }

  /// Carries the gradient of each chunk of Q or K up to that chunk, and adds theirs to the writes'.
  __device__ __forceinline__ void add_reader(Reader which, Tiles& grads,
                                             const SplitTile (&writes)[kLast]) {
    ChannelPair raw;
    read_tokens(which, raw);
    float since_start[2] = {1, 1};
#pragma unroll
    for (int n = 0; n < 2 * kChunk; ++n)
      raw[n / 2][n % 2] *= since_start[n % 2] *= decays_[n / 2][n % 2];
    Tiles tiles;
    to_tiles(raw, tiles);
#pragma unroll
    for (int writer = 0; writer < kLast; ++writer) {
#pragma unroll
      for (int reader = 1; reader < kStretchChunks; ++reader) {
        if (reader <= writer) continue;
        Accumulator& grad = grads[reader];
#pragma unroll
        for (int c = 0; c < 2; ++c) add_passing(dot(tiles[reader], grad, c), c, writer, reader);
        decay(grad, writer);
        multiply_add(
            grad, writes[writer],
            SplitTile::load<Read::transposed, true>(between(reader, writer), 0, which * 2 * kTile));
      }
    }
    Accumulator by_write[kLast] = {};
#pragma unroll
    for (int reader = kLast; reader > 0; --reader) {
      const SplitTile read = SplitTile::of(tiles[reader]);
#pragma unroll
      for (int writer = 0; writer < kLast; ++writer) {
        if (writer >= reader) continue;
        if (reader < kLast) decay(by_write[writer], reader);
        multiply_add(
            by_write[writer], read,
            SplitTile::load<Read::plain, true>(between(reader, writer), 0, which * 2 * kTile));
      }
      sums_.writes[reader - 1] += by_write[reader - 1];
    }
  }

  /// Makes the sums the gradients of each chunk's own Q, K and W, and gives that of its decay.
  __device__ __forceinline__ void add_between_chunks(float (&by_decay)[2]) {
    ChannelPair raw, written;
    read_tokens(kKeys, raw);
    float to_end[2] = {1, 1};
#pragma unroll
    for (int n = 2 * kChunk - 1; n >= 0; --n) {
      written[n / 2][n % 2] = raw[n / 2][n % 2] * to_end[n % 2];
      to_end[n % 2] *= decays_[n / 2][n % 2];
    }
#pragma unroll
    for (int n = 0; n < 2 * kStretchChunks; ++n)
      wholes_[n / 2][n % 2] = team_shuffle(to_end[n % 2], (tile_lane() & ~3) + n / 2);

    Tiles tiles;
    to_tiles(written, tiles);
    SplitTile writes[kLast];
    float (&carried)[2] = sums_.through;
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        passing_[chunk][c] = 0;
        add_passing(carried[c], c, chunk, kStretchChunks);
        carried[c] = carried[c] * wholes_[chunk][c] + dot(tiles[chunk], sums_.writes[chunk], c);
      }
      if (chunk < kLast) writes[chunk] = SplitTile::of(tiles[chunk]);
    }
    float later[2] = {1, 1};
#pragma unroll
    for (int chunk = kLast; chunk > 0; --chunk) {
      later[0] *= wholes_[chunk][0], later[1] *= wholes_[chunk][1];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_.writes[chunk - 1].x[i] *= later[i / 2 % 2];
    }
    // Keys and queries take turns in the same registers and instructions.
#pragma unroll 1
    for (int which = 0; which < kReaders; ++which) {
      add_reader(Reader(which), sums_.reads[0], writes);
#pragma unroll
      for (int chunk = 1; chunk < kStretchChunks; ++chunk) {
        const Accumulator done = sums_.reads[0][chunk];
        sums_.reads[0][chunk] = sums_.reads[1][chunk], sums_.reads[1][chunk] = done;
      }
    }
    float4 fours[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) fours[n] = {passing_[n][0], passing_[n][1], 0, 0};
    trade(fours);
    by_decay[0] = (fours[0].x + fours[1].x) + (fours[2].x + fours[3].x);
    by_decay[1] = (fours[0].y + fours[1].y) + (fours[2].y + fours[3].y);
  }

  /// One channel's gradients of K, Q and W, and then those of k and q.
  struct Channel {
    Fours grads[kReaders + 1];
    Column decays;
    float by_decay;
  };

  /// Unrolled, the two channels would outgrow the instruction cache. So they take turns in the
  /// same registers.
  __device__ __forceinline__ void add_within_chunks(const Gates<2>& gates,
                                                    const float (&by_decay)[2],
                                                    ChannelPair (&grads)[kReaders],
                                                    float2* parameter_sums) {
    Channel channels[2];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      take_half(sums_.reads[kKeys], c, channels[c].grads[kKeys]);
      take_half(sums_.reads[kQueries], c, channels[c].grads[kQueries]);
      take_half(sums_.writes, c, channels[c].grads[kReaders]);
#pragma unroll
      for (int t = 0; t < kChunk; ++t) channels[c].decays[t] = decays_[t][c];
      channels[c].by_decay = by_decay[c];
    }
#pragma unroll 1
    for (int c = 0; c < 2; ++c) {
      DecayGradients chunk;
      follow_channel(c, channels[0], chunk);
      follow_gates(gates.of_channel(c), c, chunk.dg, parameter_sums);
      channels[0] = channels[1];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float *k = chunk.dk + 4 * n, *q = chunk.dq + 4 * n;
        channels[1].grads[kKeys][n] = {k[0], k[1], k[2], k[3]};
        channels[1].grads[kQueries][n] = {q[0], q[1], q[2], q[3]};
      }
      // The gates' gradients leave together, once both channels have theirs.
#pragma unroll
      for (int t = 0; t < kChunk; ++t) channels[1].decays[t] = chunk.dg[t];
    }
    ChannelPair by_gate;
#pragma unroll
    for (int n = 0; n < 2 * kChunk; ++n) {
      const int t = n / 2, c = n % 2;
      by_gate[t][c] = channels[c].decays[t];
#pragma unroll
      for (int which = 0; which < kReaders; ++which) {
        const float4& four = channels[c].grads[which][t / 4];
        grads[which][t][c] = t % 4 == 0   ? four.x
                             : t % 4 == 1 ? four.y
                             : t % 4 == 2 ? four.z
                                          : four.w;
      }
    }
    tokens_.write_gates(by_gate);
  }

  __device__ __forceinline__ void follow_channel(int c, Channel& from, DecayGradients& chunk) {
    Column by_written;
    read_column(kKeys, job_.q.dtype, c, chunk.k);
    read_column(kQueries, job_.q.dtype, c, chunk.q);
    to_column(from.grads[kKeys], chunk.dk), to_column(from.grads[kQueries], chunk.dq);
    to_column(from.grads[kReaders], by_written);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) chunk.decay[t] = from.decays[t];
    Memory::later().within[tile_lane() % 4].follow(chunk, from.by_decay, by_written);
  }

  __device__ __forceinline__ void follow_gates(const Gates<1>& gates, int c, Column& grads,
                                               float2* parameter_sums) {
    if (job_.gate == kKdaGateLog) return;
    Column raw;
    read_gates(c, raw);
    const float2 terms = pass_gates(job_, gates, raw, grads, item_.tokens);
    if (job_.parameter_sums && tile_lane() % 4 == 0) parameter_sums[Lanes::channel() + c] = terms;
  }

  const Job& job_;
  const Item item_;
  Sums sums_;
  Tokens tokens_;
  ChannelPair decays_ = {};
  /// For each chunk and channel: its decay, and this lane's terms of that decay's gradient.
  float wholes_[kStretchChunks][2], passing_[kStretchChunks][2];
};

template <int Keys>
__global__ void __launch_bounds__(Contraction<Keys>::kThreads,
                                  ChannelGradients<Keys>::Memory::kResident)
    gradients_by_channel(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_query_head(job, Keys, [&](Item item, float2* parameter_sums) {
    // Only value heads that share a query head need this, so it stays out of the registers.
    volatile float earlier[kReaders * kChunk * 2];
#pragma unroll 1
    for (int member = 0;; ++member, ++item.head, parameter_sums += Keys) {
      const bool last = member + 1 == job.group;
      ChannelPair grads[kReaders];
      ChannelGradients<Keys> head(job, item);
      head.run(grads, parameter_sums);
      float* each = &grads[0][0][0];
      if (member > 0) {
#pragma unroll
        for (int n = 0; n < kReaders * kChunk * 2; ++n) each[n] += earlier[n];
      }
      if (last) return head.write(grads);
#pragma unroll
      for (int n = 0; n < kReaders * kChunk * 2; ++n) earlier[n] = each[n];
      __syncthreads();
    }
  });
}

template <int Keys>
void start_gradients_by_channel(const Context& context, const Job& job) {
  if constexpr (Keys <= kMostTensorCoreKeys) {
    ChannelGradients<Keys>::Memory::launch(context, gradients_by_channel<Keys>, job,
                                           kReaders + size_of(job.g.dtype) / 2);
  }
}

}  // namespace polykern::kda::tensor_cores
