// A depthwise convolution as a sliding window. A thread takes a run of channels through a chunk of
// the tokens, with the last few inputs in registers and the next few in flight. The backward pass
// recomputes the sums, and a second kernel adds the chunks' parameter gradients in order.
#include "gpu/divisor.cuh"
#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"
#include "math/column_sums.h"
#include "ops/causal_conv1d/gpu/edges.cuh"
#include "ops/causal_conv1d/gpu/lanes.cuh"

namespace polykern::causal_conv1d {
namespace {

using namespace gpu;
using Activations = math::ScalarActivations;

constexpr int kThreads = 128, kResidentBlocks = 4, kBatch = 8;

/// Wider windows leave registers for fewer channels.
template <class T, int Taps>
constexpr int kChannels = kIsAny<T>  ? 1
                          : Taps > 4 ? 2
                                     : 4;

template <class Pass>
struct Work : Pass {
  WideDivisor runs;
  int64_t chunk;
  float* partials;  ///< [chunks, the weight's and the bias's]
};

/// A narrower kernel takes the last taps. The others are skipped, since 0 * NaN would spread.
template <class T, int Taps>
struct Window {
  static constexpr int kSize = kChannels<T, Taps>;
  using Channels = Run<T, kSize>;
  using Values = float[kSize];

  int64_t channel, chunk;
  int unused;
  Values weights[Taps], bias, inputs[Taps];

  template <class Pass>
  __device__ __forceinline__ explicit Window(const Work<Pass>& work)
      : chunk(thread_index()), unused(Taps - work.width) {
    channel = work.runs.split_off(chunk) * kSize;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      bias[i] = OneLane{channel + i}.bias(work);
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap)
        weights[tap][i] = OneLane{channel + i}.weight(work, greater(tap - unused, 0));
    }
  }

  __device__ __forceinline__ void start(const Inputs& in, const Inputs::Segment& segment) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) {
      const int64_t step = segment.begin - Taps + tap, age = step - segment.whole.begin + in.kept;
      Channels{}.unpack(inputs[tap]);
      if (step >= segment.whole.begin) {
        Channels::load(in.x, in.x.offset(segment.row, step, 0), channel).unpack(inputs[tap]);
      } else if (in.initial_state && age >= 0) {
#pragma unroll
        for (int i = 0; i < kSize; ++i)
          inputs[tap][i] =
              OneLane{channel + i}.read(in.initial_state, in.state_row(segment.sequence), age);
      }
    }
  }

  /// Takes in the next step, and gives its sums.
  __device__ __forceinline__ void advance(const Channels& x, Values& sums) {
#pragma unroll
    for (int j = 0; j < (Taps - 1) * kSize; ++j)
      inputs[j / kSize][j % kSize] = inputs[j / kSize + 1][j % kSize];
    x.unpack(inputs[Taps - 1]);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      sums[i] = bias[i];
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        if (tap >= unused) sums[i] += weights[tap][i] * inputs[tap][i];
      }
    }
  }

  /// Calls `body` with each segment of the chunk that is a sequence's, and zeroes `out` elsewhere.
  template <class Pass, class Body>
  __device__ __forceinline__ void for_each_segment(const Work<Pass>& work, const Strided<3>& out,
                                                   const Body& body) {
    const int64_t end =
        lesser((chunk + 1) * work.chunk, work.sequences.rows * work.sequences.length);
    for (int64_t token = chunk * work.chunk; token < end;) {
      const Inputs::Segment segment = work.segment_at(token, end);
      token += segment.end - segment.begin;
      if (segment.sequence >= 0) body(segment);
#pragma unroll 1
      for (int64_t step = segment.begin; step < segment.end && segment.sequence < 0; ++step)
        Channels{}.store(out, out.offset(segment.row, step, 0), channel);
    }
  }
};

template <class T, int Taps, bool Silu>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    forward_kernel(const POLYKERN_GRID_CONSTANT Work<Forward> work) {
  using Own = Window<T, Taps>;
  Own window(work);
  window.for_each_segment(work, work.y, [&](const Inputs::Segment& segment) {
    int64_t from = work.x.offset(segment.row, segment.begin, 0),
            to = work.y.offset(segment.row, segment.begin, 0);
    int left = segment.end - segment.begin;
    // A whole batch is loaded at once, since waiting for one load may mean waiting for later ones.
    typename Own::Channels x[kBatch], next[kBatch];
    const auto load = [&](int steps) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += work.x.strides[1]) {
        if (i < steps) next[i] = Own::Channels::load(work.x, from, window.channel);
      }
    };
    load(left), window.start(work, segment);
    for (; left > 0; left -= kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) x[i] = next[i];
      load(left - kBatch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += work.y.strides[1]) {
        typename Own::Values y;
        window.advance(x[i], y);
#pragma unroll
        for (float& value : y) value = Silu ? Activations::silu(value) : value;
        if (i < left) store_run<T>(work.y, to, window.channel, y);
      }
    }
  });
}

template <class T, int Taps, bool Silu>
__global__ void __launch_bounds__(kThreads, kResidentBlocks - 1)
    backward_kernel(const POLYKERN_GRID_CONSTANT Work<Backward> work) {
  using Own = Window<T, Taps>;
  constexpr int kSize = Own::kSize;
  Own window(work);
  typename Own::Values grad_weights[Taps] = {}, grad_bias = {};
  window.for_each_segment(work, work.grad_x, [&](const Inputs::Segment& segment) {
    // An input's gradient is whole Taps - 1 steps later, so the window runs on past the segment.
    const int own = segment.end - segment.begin,
              present = lesser<int64_t>(segment.whole.end - segment.begin, own + work.width - 1);
    int64_t from_x = work.x.offset(segment.row, segment.begin, 0),
            from_grad = work.grad_y.offset(segment.row, segment.begin, 0);
    int64_t to = work.grad_x.offset(segment.row, segment.begin - (Taps - 1), 0);
    typename Own::Channels x[kBatch], grad_y[kBatch];
    const auto load = [&](int i, int step) {
      if (step < present) {
        x[i] = Own::Channels::load(work.x, from_x, window.channel);
        grad_y[i] = Own::Channels::load(work.grad_y, from_grad, window.channel);
      }
      from_x += work.x.strides[1], from_grad += work.grad_y.strides[1];
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load(i, i);
    window.start(work, segment);
    typename Own::Values grad_x[Taps] = {};
    for (int first = 0; first < own + Taps - 1; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += work.grad_x.strides[1]) {
        const int step = first + i;
        typename Own::Values sums, grads;
        window.advance(x[i], sums);
        grad_y[i].unpack(grads);
        load(i, step + kBatch);
#pragma unroll
        for (int c = 0; c < kSize; ++c) {
          const float grad =
              Silu ? grads[c] * Activations::with_slope(sums[c], Activation::silu).slope : grads[c];
          if (step < own) grad_bias[c] += grad;
#pragma unroll
          for (int tap = 0; tap < Taps; ++tap) {
            if (step < own) grad_weights[tap][c] += grad * window.inputs[tap][c];
            grad_x[tap][c] = tap + 1 < Taps ? grad_x[(tap + 1) % Taps][c] : 0;
            if (tap >= window.unused && step < present)
              grad_x[tap][c] += window.weights[tap][c] * grad;
          }
        }
        if (step >= Taps - 1 && step < own + Taps - 1)
          store_run<T>(work.grad_x, to, window.channel, grad_x[0]);
      }
    }
  });

  if (window.chunk * work.chunk >= work.sequences.rows * work.sequences.length) return;
  float* partials = work.partials + window.chunk * work.channels * (work.width + 1);
#pragma unroll
  for (int c = 0; c < kSize; ++c) {
    partials[work.channels * work.width + window.channel + c] = grad_bias[c];
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
      if (tap >= window.unused)
        partials[(window.channel + c) * work.width + tap - window.unused] = grad_weights[tap][c];
    }
  }
}

/// Calls `body(T, taps, runs)`, where `tensors` all move in runs of T.
template <class Body>
void with_layout(const Inputs& in, std::initializer_list<Strided<3>> tensors, const Body& body) {
  with_run_type(
      in.x.dtype, widest_pack(tensors, in.channels) >= (in.width > 4 ? 2 : 4), [&]<class T>(T) {
        if (in.width > 4)
          return body(T{}, std::integral_constant<int, 8>{}, in.channels / kChannels<T, 8>);
        body(T{}, std::integral_constant<int, 4>{}, in.channels / kChannels<T, 4>);
      });
}

/// The tokens that each thread takes, if so many blocks on each multiprocessor are to do the work.
int64_t chunk_for(const Inputs& in, int64_t runs, int blocks, int64_t least) {
  const int64_t chunks =
      greater<int64_t>(int64_t{multiprocessor_count()} * blocks * kThreads / runs, 1);
  return clamped<int64_t>(ceil_div(in.sequences.rows * in.sequences.length, chunks), least, 4096);
}

}  // namespace

void run_gpu(const Forward& given, const Context& context, Workspace& workspace) {
  Forward pass = given;
  pass.x = channels_last(pass, pass.x, context, workspace);
  if (workspace.counting()) return;
  with_layout(pass, {pass.x, pass.y}, [&]<class T>(T, auto taps, int64_t runs) {
    const int64_t tokens = pass.sequences.rows * pass.sequences.length;
    const int64_t chunk =
        chunk_for(pass, runs, kResidentBlocks,
                  clamped<int64_t>(tokens / greater<int64_t>(pass.sequences.count, 1), 1, kBatch));
    launch(context, pass.silu ? forward_kernel<T, taps(), true> : forward_kernel<T, taps(), false>,
           {ceil_div(ceil_div(tokens, chunk) * runs, kThreads), kThreads},
           Work<Forward>{pass, WideDivisor(runs), chunk});
  });
  finish_sequences(pass, context);
}

void run_gpu(const Backward& given, const Context& context, Workspace& workspace) {
  Backward pass = given;
  pass.x = channels_last(pass, pass.x, context, workspace);
  pass.grad_y = channels_last(pass, pass.grad_y, context, workspace);
  // The chunks do not depend on the layout, so neither does the workspace.
  const int64_t chunk =
      chunk_for(pass, ceil_div(pass.channels, pass.width > 4 ? 2 : 4), kResidentBlocks - 1, 32);
  const int64_t chunks = ceil_div(pass.sequences.rows * pass.sequences.length, chunk),
                taps = pass.channels * pass.width, pitch = taps + pass.channels;
  float* partials = workspace.take<float>(chunks * pitch);
  if (workspace.counting()) return;
  with_layout(pass, {pass.x, pass.grad_y, pass.grad_x}, [&]<class T>(T, auto width, int64_t runs) {
    launch(context,
           pass.silu ? backward_kernel<T, width(), true> : backward_kernel<T, width(), false>,
           {ceil_div(chunks * runs, kThreads), kThreads},
           Work<Backward>{pass, WideDivisor(runs), chunk, partials});
  });
  finish_sequences(pass, context);
  math::sum_columns_gpu({{partials, DType::float32, chunks, taps, pitch}, pass.grad_weight},
                        context);
  if (pass.grad_bias)
    math::sum_columns_gpu(
        {{partials + taps, DType::float32, chunks, pass.channels, pitch}, pass.grad_bias}, context);
}

}  // namespace polykern::causal_conv1d
