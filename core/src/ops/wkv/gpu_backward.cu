// A single-pass parallel scan, in reverse. Tiles are taken from the end of the row. Each thread
// reads its chunk of k, v and grad_y once, rebuilds its starting state from the tile's checkpoint,
// and replays the chunk into registers. A scan in reverse brings it the gradient of its last state,
// and it unwinds the chunk from there. Each tile leaves partial parameter gradients, which a second
// kernel adds in a fixed order.
#include "ops/wkv/scan.cuh"

namespace polykern::wkv {
namespace {

struct Parameters : Backward {
  Tiling tiling;
  float* partials;  // [rows, tiles, 2, C]
};

struct Entry {
  State<float> state;  // On entering the chunk, if its first piece continues a sequence.
  float next_age;      // Of the next chunk's `state`, if the last piece goes on there.
};

__device__ __forceinline__ Entry enter(const Parameters& call, const Chunk& chunk, const Rule& rule,
                                       const Piece& first, const float* k, const float* v) {
  __shared__ Board<State<float>, kTileChunks> summaries;
  const int slot = threadIdx.y;
  const auto checkpoint_at = [&](int64_t step, int part) {
    return *call.checkpoints.at<float>(chunk.row, step / kWkvCheckpointSteps - 1, part,
                                       chunk.channel);
  };
  State<float> state = Rule::empty();
  if (first.chunks_before > slot) {
    const int64_t step = chunk.start - slot * kChunkSteps;
    state = {checkpoint_at(step, 0), checkpoint_at(step, 1), checkpoint_at(step, 2),
             checkpoint_at(step, 3)};
  }
  const bool ends_tile = slot == kTileChunks - 1;
  const float checkpoint_age =
      ends_tile && chunk.steps == kChunkSteps ? checkpoint_at(chunk.start + kChunkSteps, 3) : 0;

  Piece last = first;
  const State<float> own = ends_tile ? Rule::empty() : chunk.summarise(call, rule, last, k, v);
  summaries[slot] = own;
  __syncthreads();
  state = summaries.fold(state, slot, first.chunks_before, kChunkSteps,
                         [&](const State<float>& a, const State<float>& b, int steps) {
                           return rule.join(a, b, steps);
                         });
  if (ends_tile) return {state, checkpoint_age};
  return {state, last.chunks_before ? rule.join(state, own, kChunkSteps).age : own.age};
}

__device__ void write_partials(const Parameters& call, const Chunk& chunk, float by_decay,
                               float by_first) {
  __shared__ float grads[2][kTileChunks][kTileChannels];
  grads[0][threadIdx.y][threadIdx.x] = by_decay;
  grads[1][threadIdx.y][threadIdx.x] = by_first;
  __syncthreads();
  const int64_t tile = chunk.row * call.tiling.tiles + chunk.order;
  for (int which = threadIdx.y; which < 2 && chunk.writes; which += blockDim.y) {
    float sum = 0;
    for (int slot = 0; slot < blockDim.y; ++slot) sum += grads[which][slot][threadIdx.x];
    call.partials[(2 * tile + which) * call.channels + chunk.channel] = sum;
  }
}

/// The replayed steps of one chunk.
template <class T>
struct Replay {
  const Parameters& call;
  const Chunk& chunk;
  const Rule& rule;
  // Replaying step i turns k[i] and grad_y[i] into two of its notes, which saves their registers.
  float k[kChunkSteps], v[kChunkSteps], grad_y[kChunkSteps], y[kChunkSteps], own_pull[kChunkSteps];
  ParameterGrads<float> grads = {};

  __device__ __forceinline__ Replay(const Parameters& call, const Chunk& chunk, const Rule& rule)
      : call(call), chunk(chunk), rule(rule) {}

  __device__ __forceinline__ Step<float> notes(int i) const {
    return {k[i], v[i], y[i], grad_y[i], own_pull[i]};
  }

  template <bool Whole>
  __device__ __forceinline__ void record(const Piece& piece, State<float>& state) {
    if (piece.chunks_before == 0) state = Rule::open(chunk.initial(call, piece.sequence));
    for_steps<Whole>(piece, [&](int i) {
      const Step<float> step = rule.record(state, grads, k[i], v[i], grad_y[i]);
      k[i] = step.signed_weight;
      y[i] = step.y;
      grad_y[i] = step.past_pull;
      own_pull[i] = step.own_pull;
    });
  }

  template <bool Whole>
  __device__ __forceinline__ Transfer<float> transfer(const Piece& piece) const {
    Transfer<float> sum = Rule::no_transfer();
    for_steps<Whole, true>(piece, [&](int i) { Rule::extend(sum, notes(i)); });
    return sum;
  }

  /// Writes the piece's gradients, and returns that of the state on entering it.
  template <bool Whole>
  __device__ __forceinline__ Triple<float> unwind(const Piece& piece, Triple<float> adjoint) {
    Rule::settle(grads, adjoint);
    T* grad_k = call.grad_k.at<T>(chunk.row, chunk.start + piece.end - 1, chunk.channel);
    T* grad_v = call.grad_v.at<T>(chunk.row, chunk.start + piece.end - 1, chunk.channel);
    for_steps<Whole, true>(piece, [&](int i) {
      float by_k, by_v;
      Rule::unwind(adjoint, notes(i), by_k, by_v);
      if (chunk.writes && call.grad_k) {
        gpu::round_into(*grad_k, by_k);
        gpu::round_into(*grad_v, by_v);
      }
      grad_k -= call.grad_k.strides[1];
      grad_v -= call.grad_v.strides[1];
    });
    if (piece.chunks_before == 0) {
      chunk.write_triple(call.grad_state, piece.sequence,
                         Rule::open_backward(chunk.initial(call, piece.sequence), adjoint));
    }
    return adjoint;
  }
};

template <class T>
__global__ __launch_bounds__(kTileThreads, 2) void backward_kernel(const Parameters call) {
  const Chunk chunk(call, call.tiling, true);
  const auto time_decay = chunk.parameter(call.time_decay),
             time_first = chunk.parameter(call.time_first);
  Rule rule;
  Replay<T> replay(call, chunk, rule);
  chunk.read<T>(call.k, replay.k);
  chunk.read<T>(call.v, replay.v);
  chunk.read<T>(call.grad_y, replay.grad_y);
  rule = Chunk::rule(call, time_decay, time_first);

  Piece piece = chunk.first_piece(call.sequences);
  auto [state, next_age] = enter(call, chunk, rule, piece, replay.k, replay.v);

  // What the first piece hands to earlier chunks, and how many later chunks that still lacks.
  Transfer<float> own = Rule::no_transfer();
  const int own_reach = piece.chunks_after;
  if (piece.whole() && own_reach > 0) {
    replay.template record<true>(piece, state);
    own = replay.template transfer<true>(piece);
  } else {
    if (!piece.whole() && call.grad_k) {
      chunk.zero<T>(call.grad_k);
      chunk.zero<T>(call.grad_v);
    }
    // Sequences that end here need nothing from later chunks, and are finished at once.
    for (; piece; piece = chunk.next_piece(call.sequences, piece)) {
      replay.template record<false>(piece, state);
      if (piece.chunks_after > 0) break;
      const Triple<float> grad = chunk.read_triple(call.grad_final_state, piece.sequence, {});
      const Triple<float> adjoint =
          replay.template unwind<false>(piece, rule.close_backward(state, grad, replay.grads));
      if (piece.chunks_before > 0) own = {adjoint, 0};
    }
  }

  if (piece) Rule::hand_over(replay.grads, state, next_age);

  const Transfer<float> later = scan(
      call.tiling, chunk, blockDim.y - 1 - threadIdx.y, Rule::no_transfer(), own, own_reach,
      piece.chunks_after,
      [](const Transfer<float>& a, const Transfer<float>& b, int) { return Rule::join(a, b); });
  if (!call.grad_k && piece.chunks_before > 0) {
    Rule::settle(replay.grads, later.added);
  } else if (piece.whole()) {
    replay.template unwind<true>(piece, later.added);
  } else if (piece) {
    replay.template unwind<false>(piece, later.added);
  }

  write_partials(call, chunk, replay.grads.w * rule.w, replay.grads.u);
  chunk.pass_empty_sequences(call.sequences, call.tiling, call.grad_final_state, call.grad_state,
                             {});
}

constexpr int kSumSlices = 32;

struct SumParameters : ParameterOutputs {
  const float* partials;
  int64_t terms;  // For each row of the output.
  gpu::Divisor slabs;
};

/// A block takes one slab of one row of one gradient. Its slices share out the terms.
__global__ __launch_bounds__(kTileChannels* kSumSlices) void sum_partials_kernel(
    const SumParameters call) {
  __shared__ float sums[kSumSlices][kTileChannels];
  uint32_t row = blockIdx.x;
  const int64_t channel = int64_t{call.slabs.split_off(row)} * kTileChannels + threadIdx.x;
  const int which = row % 2;
  row /= 2;

  float sum = 0;
  if (channel < call.channels) {
    const float* partial = call.partials + (2 * row * call.terms + which) * call.channels + channel;
#pragma unroll 8
    for (int64_t term = threadIdx.y; term < call.terms; term += kSumSlices) {
      sum += partial[2 * term * call.channels];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || channel >= call.channels) return;

  for (int slice = 1; slice < kSumSlices; ++slice) sum += sums[slice][threadIdx.x];
  const Strided<2> grad = which ? call.grads[1] : call.grads[0];
  const int64_t offset = grad.offset(row, channel);
  gpu::store_any(grad, offset, call.add ? sum + gpu::load_any(grad, offset) : sum);
}

}  // namespace

void backward_gpu(const WkvBackward& op, const Context& context, Workspace& workspace) {
  const Backward backward(op);
  const Tiling tiling(backward, Faults::of<WkvBackward>(context), workspace);
  const int64_t rows = backward.sequences.rows, channels = backward.channels;
  const Parameters call{backward, tiling,
                        workspace.take<float>(rows * tiling.tiles * 2 * channels)};
  if (workspace.counting()) return;
  gpu::with_float_type(op.k.dtype,
                       [&]<class T>(T) { tiling.launch(context, backward_kernel<T>, call); });

  const ParameterOutputs outputs(op);
  const int64_t terms = tiling.tiles * (outputs.rows == 1 ? rows : 1);
  const gpu::Grid grid{outputs.rows * 2 * ceil_div(channels, kTileChannels),
                       dim3(kTileChannels, kSumSlices)};
  gpu::launch(context, sum_partials_kernel, grid,
              SumParameters{outputs, call.partials, terms, tiling.slabs});
}

}  // namespace polykern::wkv
