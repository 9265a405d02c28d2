// A single-pass parallel scan. Each thread reads its chunk of k and v once, sums it up into a
// state, learns from the scan what state it starts from, and then walks the chunk again to write y.
// tiles.cuh has the layout.
#include "ops/wkv/scan.cuh"

namespace polykern::wkv {
namespace {

struct Parameters : Forward {
  Tiling tiling;
};

__device__ void write_checkpoint(const Forward& call, const Chunk& chunk,
                                 const State<float>& state) {
  const int64_t end = chunk.start + kChunkSteps;
  if (!call.checkpoints || end % kWkvCheckpointSteps != 0) return;
  if (!chunk.writes || chunk.steps < kChunkSteps) return;
  float* part =
      call.checkpoints.at<float>(chunk.row, end / kWkvCheckpointSteps - 1, 0, chunk.channel);
  part[0] = state.a;
  part[call.channels] = state.b;
  part[2 * call.channels] = state.key;
  part[3 * call.channels] = state.age;
}

template <class T>
__global__ __launch_bounds__(kTileThreads, 3) void forward_kernel(const Parameters call) {
  const Chunk chunk(call, call.tiling, false);
  const auto time_decay = chunk.parameter(call.time_decay),
             time_first = chunk.parameter(call.time_first);
  float k[kChunkSteps], v[kChunkSteps];
  chunk.read<T>(call.k, k);
  chunk.read<T>(call.v, v);
  const Rule rule = Chunk::rule(call, time_decay, time_first);

  const Piece first = chunk.first_piece(call.sequences);
  Piece last = first;
  const State<float> own = chunk.summarise(call, rule, last, k, v);
  State<float> state =
      scan(call.tiling, chunk, threadIdx.y, Rule::empty(), own, last.chunks_before,
           first.chunks_before, [&](const State<float>& a, const State<float>& b, int steps) {
             return rule.join(a, b, steps);
           });

  if (!first.whole() && call.y) chunk.zero<T>(call.y);
  for (Piece piece = first; piece; piece = chunk.next_piece(call.sequences, piece)) {
    if (!call.y && !call.checkpoints && piece.chunks_after > 0) break;
    if (piece.chunks_before == 0) state = Rule::open(chunk.initial(call, piece.sequence));
    T* y = call.y.at<T>(chunk.row, chunk.start + piece.begin, chunk.channel);
    const auto step = [&](int i) {
      const float value = rule.step(state, k[i], v[i]);
      if (chunk.writes && call.y) gpu::round_into(*y, value);
      y += call.y.strides[1];
    };
    if (piece.whole()) {
      for_steps<true>(piece, step);
    } else {
      for_steps<false>(piece, step);
    }
    if (piece.chunks_after == 0) {
      chunk.write_triple(call.final_state, piece.sequence, rule.close(state));
    }
  }

  write_checkpoint(call, chunk, last.end == kChunkSteps ? state : State<float>{});
  chunk.pass_empty_sequences(call.sequences, call.tiling, call.state, call.final_state,
                             Rule::empty_triple());
}

}  // namespace

void forward_gpu(const Wkv& op, const Context& context, Workspace& workspace) {
  const Forward forward(op);
  const Parameters call{forward, Tiling(forward, Faults::of<Wkv>(context), workspace)};
  if (workspace.counting()) return;
  gpu::with_float_type(op.k.dtype,
                       [&]<class T>(T) { call.tiling.launch(context, forward_kernel<T>, call); });
}

}  // namespace polykern::wkv
