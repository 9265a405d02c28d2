// How the GPU kernels divide a batch.
//
// A thread takes one channel over a chunk of kChunkSteps steps, held in registers. A block stacks
// up to kTileChunks chunks of kTileChannels channels into a tile. Chunks lie at fixed places in the
// row whatever the sequences are, so packed and padded batches are balanced like full ones.
#pragma once

#include "gpu/divisor.cuh"
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "ops/wkv/kernels.h"
#include "ops/wkv/recurrence.h"

namespace polykern::wkv {

constexpr int kChunkSteps = 16;
constexpr int kTileChunks = 8;
constexpr int kTileChannels = 32;
constexpr int kTileSteps = kChunkSteps * kTileChunks;
constexpr int kTileThreads = kTileChannels * kTileChunks;
static_assert(kTileSteps % kWkvCheckpointSteps == 0 && kWkvCheckpointSteps % kChunkSteps == 0);

struct DeviceMath {
  using Scalar = float;
  using Value = float;

  __device__ static float exp(float x) { return expf(x); }
  __device__ static float exp_of_negative(float x) { return gpu::fast_exp2(x * 1.442695041f); }
  __device__ static float reciprocal(float x) { return gpu::fast_reciprocal(x); }
  __device__ static float abs(float x) { return fabsf(x); }
  __device__ static bool sign_bit(float x) { return __float_as_int(x) < 0; }
};

using Rule = Recurrence<DeviceMath>;

/// The tiles of a call, and the memory through which they talk.
struct Tiling {
  gpu::Divisor slabs, rows;
  int64_t tiles;  // Along a row.
  int64_t blocks;
  int chunks;  // In a tile. Fewer than kTileChunks only if a row is one tile.
  uint32_t* tickets = nullptr;
  uint4* posts = nullptr;  // [tiles - 1, rows, slabs, kTileChannels]
  Faults faults;

  Tiling(const Inputs& in, const Faults& faults, Workspace& workspace)
      : slabs(ceil_div(in.channels, kTileChannels)),
        rows(in.sequences.rows),
        tiles(greater<int64_t>(1, ceil_div(in.sequences.length, kTileSteps))),
        blocks(tiles * in.sequences.rows * ceil_div(in.channels, kTileChannels)),
        chunks(clamped<int64_t>(ceil_div(in.sequences.length, kChunkSteps), 1, kTileChunks)),
        faults(faults) {
    if (tiles == 1) return;
    tickets = workspace.take<uint32_t>(1);
    posts = workspace.take<uint4>(post_count());
  }

  int64_t post_count() const { return (blocks - blocks / tiles) * kTileChannels; }

  template <class Parameters>
  void launch(const Context& context, void (*kernel)(Parameters), const Parameters& call) const {
    if (tiles > 1 && blocks > 0) {
      const size_t bytes =
          reinterpret_cast<char*>(posts + post_count()) - reinterpret_cast<char*>(tickets);
      gpu::fill_bytes(context, tickets, 0xff, bytes);
    }
    gpu::launch(context, kernel, {blocks, dim3(kTileChannels, chunks)}, call);
  }
};

/// Steps `begin` to `end` of a chunk, which all belong to `sequence`.
struct Piece {
  int64_t sequence;
  int begin, end;
  int chunks_before, chunks_after;  // How many other chunks the sequence reaches into.

  __device__ bool whole() const { return begin == 0 && end == kChunkSteps; }
  __device__ explicit operator bool() const { return begin < end; }
};

/// Calls `body(i)` for each step of a piece. `i` is a constant, so arrays stay in registers.
template <bool Whole, bool Reversed = false, class Body>
__device__ __forceinline__ void for_steps(const Piece& piece, const Body& body) {
#pragma unroll
  for (int n = 0; n < kChunkSteps; ++n) {
    const int i = Reversed ? kChunkSteps - 1 - n : n;
    if (Whole || (piece.begin <= i && i < piece.end)) body(i);
  }
}

/// This thread's place in the batch.
struct Chunk {
  uint32_t ticket, row, order;  // `order` counts the row's tiles in the direction of the scan.
  int64_t channel, start;
  int steps;  // Fewer than kChunkSteps at the end of a row.
  /// Threads past the last channel repeat its work, to meet the barriers, and write nothing.
  bool writes;

  /// Blocks draw tickets as they start, so every tile that one waits for is already running.
  __device__ Chunk(const Inputs& in, const Tiling& tiling, bool reversed) {
    __shared__ uint32_t drawn;
    ticket = blockIdx.x;
    if (tiling.tiles > 1) {
      if (threadIdx.x == 0 && threadIdx.y == 0) drawn = atomicAdd(tiling.tickets, 1) + 1;
      __syncthreads();
      ticket = drawn;
    }
    order = ticket;
    channel = int64_t{tiling.slabs.split_off(order)} * kTileChannels + threadIdx.x;
    row = tiling.rows.split_off(order);
    writes = channel < in.channels;
    if (!writes) channel = in.channels - 1;
    start = (reversed ? tiling.tiles - 1 - order : order) * kTileSteps + threadIdx.y * kChunkSteps;
    steps = clamped<int64_t>(in.sequences.length - start, 0, kChunkSteps);
  }

  template <class T>
  __device__ __forceinline__ void read(const Strided<3>& tensor, float* values) const {
    const T* from = tensor.at<T>(row, start, channel);
    T stored[kChunkSteps];
    if (steps == kChunkSteps) {
#pragma unroll
      for (int i = 0; i < kChunkSteps; ++i, from += tensor.strides[1]) stored[i] = *from;
    } else {
#pragma unroll
      for (int i = 0; i < kChunkSteps; ++i, from += tensor.strides[1]) {
        stored[i] = i < steps ? *from : T{};
      }
    }
#pragma unroll
    for (int i = 0; i < kChunkSteps; ++i) values[i] = gpu::to_float(stored[i]);
  }

  /// Steps that belong to a sequence are written again later.
  template <class T>
  __device__ void zero(const Strided<3>& tensor) const {
#pragma unroll 1
    for (int i = 0; writes && i < steps; ++i) *tensor.at<T>(row, start + i, channel) = T{};
  }

  /// The first piece that belongs to `sequence` or a later one. False if there is none.
  __device__ Piece piece_from(const Sequences& sequences, int64_t sequence) const {
    for (; sequence < sequences.end_in(row); ++sequence) {
      const Span span = sequences.span(sequence);
      if (span.begin >= start + steps) break;
      if (span.end <= greater(span.begin, start)) continue;
      return {sequence, int(greater<int64_t>(span.begin - start, 0)),
              int(lesser<int64_t>(span.end - start, steps)), chunks_in(start - span.begin),
              chunks_in(span.end - start - kChunkSteps)};
    }
    return {};
  }

  __device__ Piece first_piece(const Sequences& sequences) const {
    if (!sequences.packed() && !sequences.valid) {
      return {row, 0, steps, steps ? chunks_in(start) : 0,
              chunks_in(sequences.length - start - kChunkSteps)};
    }
    return piece_from(sequences, sequences.first_after(row, start));
  }

  __device__ Piece next_piece(const Sequences& sequences, const Piece& piece) const {
    return piece.end < steps ? piece_from(sequences, piece.sequence + 1) : Piece{};
  }

  /// Split from `rule` so that these loads are in flight together with the chunk's own.
  __device__ gpu::AnyFloat parameter(const Strided<1>& tensor) const {
    return gpu::AnyFloat(tensor, tensor.offset(channel));
  }

  __device__ static Rule rule(const Inputs& in, gpu::AnyFloat time_decay,
                              gpu::AnyFloat time_first) {
    return Rule::of(time_decay.value(in.time_decay.dtype), time_first.value(in.time_first.dtype),
                    in.decay_is_w);
  }

  __device__ Triple<float> read_triple(const Strided<3>& states, int64_t sequence,
                                       const Triple<float>& if_absent) const {
    if (!states) return if_absent;
    const float* part = states.at<float>(sequence, 0, channel);
    return {part[0], part[states.strides[1]], part[2 * states.strides[1]]};
  }

  __device__ void write_triple(const Strided<3>& states, int64_t sequence,
                               const Triple<float>& triple) const {
    if (!states || !writes) return;
    float* part = states.at<float>(sequence, 0, channel);
    part[0] = triple.a;
    part[states.strides[1]] = triple.b;
    part[2 * states.strides[1]] = triple.p;
  }

  __device__ Triple<float> initial(const Inputs& in, int64_t sequence) const {
    return read_triple(in.state, sequence, Rule::empty_triple());
  }

  /// Sequences without steps meet no chunk, so the chunks of their row share out the copying.
  /// They check the sequences' bounds on the way.
  __device__ void pass_empty_sequences(const Sequences& sequences, const Tiling& tiling,
                                       const Strided<3>& from, const Strided<3>& to,
                                       const Triple<float>& if_absent) const {
    if (!sequences.packed() && start > 0) return;
#pragma unroll 1
    for (int64_t sequence = sequences.first_in(row) + start / kChunkSteps;
         sequence < sequences.end_in(row); sequence += tiling.tiles * tiling.chunks) {
      sequences.check(sequence, tiling.faults);
      const Span span = sequences.span(sequence);
      if (span.begin == span.end)
        write_triple(to, sequence, read_triple(from, sequence, if_absent));
    }
  }

  /// The state that the last piece leaves, counting only this chunk's steps and, if its sequence
  /// begins here, the initial state. `piece` comes in as the first piece and leaves as the last.
  __device__ __forceinline__ State<float> summarise(const Inputs& in, const Rule& rule,
                                                    Piece& piece, const float* k,
                                                    const float* v) const {
    for (Piece next = piece; next; next = next_piece(in.sequences, next)) piece = next;
    State<float> state = Rule::empty();
    if (piece.chunks_after == 0) return state;
    if (piece.chunks_before == 0) state = Rule::open(initial(in, piece.sequence));
    const auto advance = [&](int i) { rule.advance(state, k[i], v[i]); };
    if (piece.whole()) {
      for_steps<true>(piece, advance);
    } else {
      for_steps<false>(piece, advance);
    }
    return state;
  }

 private:
  __device__ static int chunks_in(int64_t steps) {
    return steps > 0
               ? lesser<uint64_t>(uint64_t(steps + kChunkSteps - 1) / kChunkSteps, INT32_MAX / 2)
               : 0;
  }
};

}  // namespace polykern::wkv
