// The gradients of q, k, g and beta with a gate for each channel, by the method of
// tensor_cores/gradients_by_channel.cuh. Each warp finishes its own 16 channels. Pairs of different
// chunks go on tensor cores, by Horner's rule over the chunks' decays. Pairs within a chunk go in
// float32, with a lane for each chunk and two channels.
#pragma once

#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/within_chunk.cuh"
#include "ops/kda/sm90/gradient_block.cuh"

namespace polykern::kda::sm90 {

template <int Size>
class ChannelGate {
  using Crew = sm90::Crew<Size>;
  static constexpr int kLast = kStretchChunks - 1;
  /// A channel of one chunk passes between the two layouts as a float4 for each lane.
  static constexpr int kTrade = kTileLanes + 1;

 public:
  using Order = InOrder<kStretch>;
  static constexpr int kSize = Size, kParameters = Size;

  struct Header : sm90::Header {
    float biases[Size], rate;
  };
  struct Dots {
    Padded<BFloat16, kChunk, kReaders * 2 * kTile> between[kPairs - kStretchChunks];
    WithinChunk within[kStretchChunks];
  };
  struct Own {
    /// In float32, the second has the later channels. The gradients take their place.
    Matrix<kStretch, Size> gates[2];
    float4 trades[Crew::kWarps][3 * kStretchChunks * kTrade];
  };

#if POLYKERN_HOPPER
  /// Only value heads that share a query head need this, so it stays out of the registers.
  using Earlier = volatile float[kReaders * 2 * kChunk];

  // What the movers do for this kind of gate.

  class Describer {
   public:
    __device__ __forceinline__ Describer(const Job& job, const Item& item, int token)
        : parameters_(job, item.head, token, kStretch) {}

    __device__ __forceinline__ void write(const Job& job, int token, bool, Header& to) const {
#pragma unroll
      for (int i = 0; i < Size / kStretch; ++i)
        to.biases[i * kStretch + token] = parameters_.bias(job, i);
      if (token == 0) to.rate = parameters_.rate(job);
    }

   private:
    GateParameters<Size / kStretch> parameters_;
  };

  __device__ __forceinline__ static void fetch(const Job& job, const Task& task, Own& to) {
    move_gates(job.g, task, to, Pieces::template fetch<>);
  }
  __device__ __forceinline__ static void store(const Job& job, const Task& task, Own& from) {
    move_gates(job.grads.g, task, from, Pieces::store);
  }
  __device__ __forceinline__ static void write_sums(const Job&, const Header&, const Own&, int) {}

  __device__ __forceinline__ ChannelGate(const Job& job, CrewMemory<ChannelGate>& memory,
                                         Header& header, Sums<Size>& sums, int warp)
      : job_(job), memory_(memory), header_(header), sums_(sums), warp_(warp) {}

  __device__ __forceinline__ void run(Columns (&grads)[kReaders]) {
#pragma unroll
    for (int own = 0; own < sums_.kOwnDots; ++own) store_dots(own);
    find_decays();
    Accumulator writes[kLast];
    build_operands(writes);
    Crew::sync_computers();
    if (warp_ == 0) write_grad_beta(job_, header_);
    scale_sums();
    float by_decay[2];
    add_later_readers(writes, by_decay);
    add_earlier_writers(writes);
    add_within_chunks(by_decay, grads);
  }

  __device__ __forceinline__ void finish(Columns (&grads)[kReaders], Earlier& earlier) const {
    float* each = &grads[0][0][0];
    if (!header_.task.first) {
#pragma unroll
      for (int n = 0; n < kReaders * 2 * kChunk; ++n) each[n] += earlier[n];
    }
    if (header_.task.last)
      return finish_readers(job_, grads, memory_.tokens, header_.scales, memory_.own.trades, warp_);
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kChunk; ++n) earlier[n] = each[n];
  }

 private:
  using Pieces = RowPieces<StretchOrder, Crew::kMovers, Size / 8>;

  template <class Move>
  __device__ __forceinline__ static void move_gates(const Strided<4>& tensor, const Task& task,
                                                    Own& memory, const Move& move) {
    const int bytes = tensor.dtype == DType::float32 ? 4 : 2;
    char* global = Pieces::in(tensor, task.row, task.step, task.head, bytes);
#pragma unroll 1
    for (int half = 0; half < bytes / 2; ++half) {
      move(memory.gates[half].at(Pieces::row(), 8 * Pieces::piece()), global + 2 * Size * half,
           pitch_of(tensor, bytes), task.tokens);
    }
  }

  __device__ __forceinline__ static int own_chunk() { return tile_lane() % 4; }
  __device__ __forceinline__ int own_tokens() const {
    return header_.task.tokens - StretchOrder::first_token();
  }
  __device__ __forceinline__ int left(int c) const { return warp_ * kTile + 8 * c; }
  __device__ __forceinline__ Gates<1> gates(int c) const {
    return {header_.rate, header_.biases + left(c) + tile_row(0)};
  }
  __device__ __forceinline__ float* wide_gates(int c) const {
    constexpr int kHalf = Crew::kWarps / 2;
    const uint32_t column = warp_ % kHalf * 2 * kTile + 2 * tile_row(0);
    BFloat16* first = memory_.own.gates[warp_ / kHalf].at(StretchOrder::own_row(0), column);
    return beside(reinterpret_cast<float*>(first), 2 * c);
  }
  __device__ __forceinline__ void read_gates(int c, Column& to) const {
    if (!job_.has_wide_gates()) return load_column(memory_.own.gates[0], left(c), to);
    for_each_float<kChunk>(wide_gates(c), [&](int t, float gate) { to[t] = gate; });
  }
  __device__ __forceinline__ SplitTile between(Read how, int reader, int writer, int which) const {
    auto& dots = memory_.dots().between[pair_of(reader - 1, writer)];
    return how == Read::plain ? SplitTile::load<Read::plain, true>(dots, 0, which * 2 * kTile)
                              : SplitTile::load<Read::transposed, true>(dots, 0, which * 2 * kTile);
  }

  // In a tile, a lane has four tokens of each chunk, and otherwise one whole chunk. They trade
  // through the warp's own memory, where a channel's chunks take the places from `first` on.

  __device__ __forceinline__ float4& tile_side(int place) const {
    return memory_.own.trades[warp_][place * kTrade + tile_lane()];
  }
  __device__ __forceinline__ float4* chunk_side(int first) const {
    return &memory_.own.trades[warp_][(first + own_chunk()) * kTrade + (tile_lane() & ~3)];
  }
  __device__ __forceinline__ void put_column(int first, const Column& x) const {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      chunk_side(first)[n] = {x[2 * n], x[2 * n + 1], x[2 * n + 8], x[2 * n + 9]};
  }
  __device__ __forceinline__ void get_column(int first, Column& x) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float4 four = chunk_side(first)[n];
      x[2 * n] = four.x, x[2 * n + 1] = four.y, x[2 * n + 8] = four.z, x[2 * n + 9] = four.w;
    }
  }
  /// Its second channel is `kLast` places on.
  __device__ __forceinline__ Accumulator get_tile(int place) const {
    const float4 a = tile_side(place), b = tile_side(place + kLast);
    return {{a.x, a.y, b.x, b.y, a.z, a.w, b.z, b.w}};
  }

  __device__ __forceinline__ void store_dots(int own) const {
    const int reader = warp_ % kStretchChunks, which = sums_.reader_of(warp_, own);
    const auto& scales = header_.scales.by_reader;
    const float by_row[2] = {-scales[which][reader * kChunk + tile_row(0)],
                             -scales[which][reader * kChunk + tile_row(2)]};
#pragma unroll
    for (int writer = 0; writer < kStretchChunks; ++writer) {
      if (writer > reader) break;
      Accumulator tile = sums_.dots[own][writer];
      // Beta's gradient is the diagonal of dA.
      if (own == 0 && writer == warp_) {
        for_diagonal(tile,
                     [&](int row, float sum) { header_.grad_betas[writer * kChunk + row] = sum; });
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        tile.x[i] = tile.x[i] * scales[kKeys][writer * kChunk + tile_column(i)] * by_row[i / 2 % 2];
      if (writer < kLast && writer < reader) {
        SplitTile::of(tile).store(memory_.dots().between[pair_of(reader - 1, writer)], 0,
                                  which * 2 * kTile);
      } else {
        memory_.dots().within[writer].store(which, tile);
      }
    }
  }

  __device__ __forceinline__ void find_decays() {
    read_gates(0, decays_[0]), read_gates(1, decays_[1]);
    const Gates<1> own[2] = {gates(0), gates(1)};
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll
      for (int n = 0; n < 2 * kChunk; ++n) {
        float& decay = decays_[n / kChunk][n % kChunk];
        decay = fast_exp2(own[n / kChunk].template log2_decay<gate()>(job_, decay, 0));
      }
    });
    if (header_.task.tokens == kStretch) return;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t >= own_tokens()) decays_[0][t] = decays_[1][t] = 1;
    }
  }

  __device__ __forceinline__ void scale_sums() {
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      header_.scales.apply(chunk, sums_.reads[kKeys][chunk], sums_.reads[kQueries][chunk],
                           sums_.writes[chunk]);
    }
  }

  /// Gives W of all chunks but the last, and leaves K and Q of all but the first to be traded.
  __device__ __forceinline__ void build_operands(Accumulator (&writes)[kLast]) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      Column column;
      load_column(memory_.tokens[kKeys], left(c), column);
      float to_end = 1;
#pragma unroll
      for (int t = kChunk - 1; t >= 0; --t) column[t] *= to_end, to_end *= decays_[c][t];
      if (own_chunk() < kLast) put_column(c * kLast, column);
#pragma unroll
      for (int chunk = 0; chunk < kStretchChunks; ++chunk)
        wholes_[chunk][c] = team_shuffle(to_end, (tile_lane() & ~3) + chunk);
    }
    sync_wave();
#pragma unroll
    for (int chunk = 0; chunk < kLast; ++chunk) writes[chunk] = get_tile(chunk);
    sync_wave();
#pragma unroll
    for (int n = 0; n < 2 * kReaders; ++n) {
      const int c = n / kReaders, which = n % kReaders;
      Column column;
      load_column(memory_.tokens[which], left(c), column);
      float since_start = 1;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) column[t] *= since_start *= decays_[c][t];
      if (own_chunk() > 0) put_column((2 * which + c) * kLast - 1, column);
    }
  }

  __device__ __forceinline__ static void add_dots(float (&sums)[2], const Accumulator& a,
                                                  const Accumulator& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 2 % 2] += a.x[i] * b.x[i];
  }
  __device__ __forceinline__ void decay(Accumulator& tile, int chunk) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.x[i] *= wholes_[chunk][i / 2 % 2];
  }

  /// Carries the gradient of each chunk's W back to that chunk's end. On the way it finds that of
  /// each chunk's decay: what passes over it from the state or an earlier write.
  __device__ __forceinline__ void add_later_readers(const Accumulator (&writes)[kLast],
                                                    float (&by_decay)[2]) {
    // Each lane's terms take a place that has been read. In registers, ptxas would put them off.
    const auto keep = [&](int chunk, const float (&terms)[2]) {
      store_pairs<2>(&tile_side(kLast - 1 + chunk).x, terms);
    };
    float (&from_state)[2] = sums_.through;
#pragma unroll
    for (int reader = kLast; reader > 0; --reader) {
      float own[2] = {from_state[0], from_state[1]};
#pragma unroll
      for (int writer = 0; writer < reader; ++writer) {
        own[0] *= wholes_[writer][0], own[1] *= wholes_[writer][1];
        add_dots(own, writes[writer], sums_.writes[writer]);
        decay(sums_.writes[writer], reader);
      }
      from_state[0] *= wholes_[reader][0], from_state[1] *= wholes_[reader][1];
#pragma unroll
      for (int which = 0; which < kReaders; ++which) {
        const Accumulator tile = get_tile(2 * which * kLast + reader - 1);
        if (which == 0) keep(reader, own);
        add_dots(from_state, tile, sums_.reads[which][reader]);
        const SplitTile read = SplitTile::of(tile);
#pragma unroll
        for (int writer = 0; writer < reader; ++writer)
          multiply_add(sums_.writes[writer], read, between(Read::plain, reader, writer, which));
      }
    }
    keep(0, from_state);
    sync_wave();
    const float4* terms = chunk_side(kLast - 1);
    by_decay[0] = (terms[0].x + terms[1].x) + (terms[2].x + terms[3].x);
    by_decay[1] = (terms[0].y + terms[1].y) + (terms[2].y + terms[3].y);
  }

  /// Carries the gradient of each chunk's K and Q up to that chunk's start.
  __device__ __forceinline__ void add_earlier_writers(const Accumulator (&writes)[kLast]) {
#pragma unroll
    for (int writer = 0; writer < kLast; ++writer) {
      const SplitTile write = SplitTile::of(writes[writer]);
#pragma unroll
      for (int n = kReaders * (writer + 1); n < kReaders * kStretchChunks; ++n) {
        const int reader = n / kReaders, which = n % kReaders;
        Accumulator& grad = sums_.reads[which][reader];
        decay(grad, writer);
        multiply_add(grad, write, between(Read::transposed, reader, writer, which));
      }
    }
  }

  /// One channel's gradients of K, Q and W, as tiles have them.
  using Held = float4[3 * kStretchChunks];

  __device__ __forceinline__ void take_half(int c, Held& to) const {
#pragma unroll
    for (int n = 0; n < 3 * kStretchChunks; ++n) {
      const float* x = (n / 4 < kReaders ? sums_.reads[n / 4] : sums_.writes)[n % 4].x + 2 * c;
      to[n] = {x[0], x[1], x[4], x[5]};
    }
  }
  __device__ __forceinline__ void put(const Held& from) const {
    sync_wave();
#pragma unroll
    for (int n = 0; n < 3 * kStretchChunks; ++n) tile_side(n) = from[n];
  }

  /// The channels take turns in the same registers and instructions. The other one waits in the
  /// warp's memory: first its sums, and then its results.
  __device__ __forceinline__ void add_within_chunks(float (&by_decay)[2],
                                                    Columns (&grads)[kReaders]) {
    Held held;
    take_half(0, held), put(held), take_half(1, held);
#pragma unroll 1
    for (int c = 0; c < 2; ++c) {
      DecayGradients chunk;
      Column by_written;
      sync_wave();
      get_column(0, chunk.dk), get_column(4, chunk.dq), get_column(8, by_written);
      put(held);
      load_column(memory_.tokens[kKeys], left(c), chunk.k);
      load_column(memory_.tokens[kQueries], left(c), chunk.q);
#pragma unroll
      for (int t = 0; t < kChunk; ++t)
        chunk.decay[t] = decays_[0][t], decays_[0][t] = decays_[1][t];
      memory_.dots().within[own_chunk()].follow(chunk, by_decay[0], by_written);
      by_decay[0] = by_decay[1];
      write_gates(c, chunk.dg);
#pragma unroll
      for (int n = 0; n < 3 * kStretchChunks; ++n) {
        const float* x = (n / 4 == kKeys ? chunk.dk : chunk.dq) + n % 4 * 4;
        held[n] = n / 4 < kReaders ? float4{x[0], x[1], x[2], x[3]} : float4{};
      }
    }
#pragma unroll
    for (int n = 0; n < kReaders * kStretchChunks; ++n) {
      load_pairs<4>(&tile_side(n).x, grads[n / 4][0] + n % 4 * 4);
      float* x = grads[n / 4][1] + n % 4 * 4;
      x[0] = held[n].x, x[1] = held[n].y, x[2] = held[n].z, x[3] = held[n].w;
    }
  }

  __device__ __forceinline__ void write_gates(int c, Column& grads) const {
    if (job_.gate != kKdaGateLog) {
      Column raw;
      read_gates(c, raw);
      const float2 terms = pass_gates(job_, gates(c), raw, grads, header_.task.tokens);
      if (job_.parameter_sums && own_chunk() == 0)
        header_.task.parameter_sums[left(c) + tile_row(0)] = terms;
    }
    if (!job_.has_wide_gates()) return store_column(memory_.own.gates[0], left(c), grads);
    for_each_float<kChunk>(wide_gates(c), [&](int t, float& gate) { gate = grads[t]; });
  }

  const Job& job_;
  CrewMemory<ChannelGate>& memory_;
  Header& header_;
  Sums<Size>& sums_;
  const int warp_;
  Columns decays_;
  float wholes_[kStretchChunks][2];  // Each chunk's decay, in both channels.
#endif
};

template <int Size>
void start_gradients_by_channel(const Context& context, const Job& job) {
  launch_gradients<ChannelGate<Size>>(context, job);
}

}  // namespace polykern::kda::sm90
