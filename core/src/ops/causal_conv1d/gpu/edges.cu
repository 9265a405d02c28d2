#include "ops/causal_conv1d/gpu/edges.cuh"

#include <cstdlib>

#include "gpu/runtime/launch.cuh"
#include "ops/causal_conv1d/gpu/lanes.cuh"

namespace polykern::causal_conv1d {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kSide = 64;

struct Transposition {
  Strided<3> from;
  void* to;
  int64_t length, channels;
};

/// A block passes a square through shared memory. It reads along time and writes along the
/// channels.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    transpose_squares(const POLYKERN_GRID_CONSTANT Transposition work) {
  __shared__ Word square[kSide][kSide + 4 / sizeof(Word)];
  const uint32_t across = ceil_div(work.length, kSide), down = ceil_div(work.channels, kSide);
  const int64_t step = int64_t{blockIdx.x % across} * kSide,
                channel = int64_t{blockIdx.x / across % down} * kSide,
                row = blockIdx.x / across / down;
  const int own = threadIdx.x % kSide;
#pragma unroll
  for (int nth = 0; nth < kSide; nth += kThreads / kSide) {
    const int i = nth + threadIdx.x / kSide;
    if (channel + i < work.channels && step + own < work.length)
      square[i][own] = *work.from.at<Word>(row, step + own, channel + i);
  }
  __syncthreads();
  Word* to =
      static_cast<Word*>(work.to) + (row * work.length + step) * work.channels + channel + own;
#pragma unroll 4
  for (int i = threadIdx.x / kSide; i < kSide; i += kThreads / kSide) {
    if (channel + own < work.channels && step + i < work.length)
      to[i * work.channels] = square[own][i];
  }
}

template <class Pass>
struct Ends : Pass {
  uint32_t slabs;
};

/// A block takes a slab of one sequence's channels.
template <class Pass>
__global__ void __launch_bounds__(kThreads)
    finish_each(const POLYKERN_GRID_CONSTANT Ends<Pass> work) {
  const int64_t sequence = blockIdx.x / work.slabs, slab = blockIdx.x % work.slabs,
                channel = slab * kThreads + threadIdx.x;
  if (slab == 0) work.check(sequence, work.faults, threadIdx.x, kThreads);
  if (channel < work.channels)
    finish_sequence(static_cast<const Pass&>(work), sequence, OneLane{channel});
}

template <class Pass>
void finish(const Pass& pass, bool has_states, const Context& context) {
  if (!has_states && !pass.may_have_padding()) return;
  const uint32_t slabs = has_states ? ceil_div(pass.channels, kThreads) : 1;
  launch(context, finish_each<Pass>, {pass.sequences.count * slabs, kThreads},
         Ends<Pass>{pass, slabs});
}

}  // namespace

Strided<3> channels_last(const Inputs& in, const Strided<3>& tensor, const Context& context,
                         Workspace& workspace) {
  const int64_t rows = in.sequences.rows, length = in.sequences.length,
                bytes = size_of(tensor.dtype);
  if (!tensor || length < 16 ||
      std::abs(tensor.inner_stride()) <= greater<int64_t>(std::abs(tensor.strides[1]), 1))
    return tensor;
  const Transposition work{tensor, workspace.take<char>(rows * length * in.channels * bytes),
                           length, in.channels};
  if (!workspace.counting()) {
    launch(context, bytes == 2 ? transpose_squares<uint16_t> : transpose_squares<uint32_t>,
           {rows * ceil_div(length, kSide) * ceil_div(in.channels, kSide), kThreads}, work);
  }
  return TensorView(work.to, tensor.dtype, {rows, length, in.channels});
}

void finish_sequences(const Forward& pass, const Context& context) {
  finish(pass, bool(pass.final_state), context);
}

void finish_sequences(const Backward& pass, const Context& context) {
  finish(pass, pass.grad_final_state || pass.grad_initial_state, context);
}

}  // namespace polykern::causal_conv1d
