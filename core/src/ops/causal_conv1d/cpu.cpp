// A depthwise convolution as a sliding window. A task takes a slab of channels through a chunk of
// the tokens, with the last few steps' rows in a ring on the stack. The backward pass cuts the
// tokens by the shape alone, and adds the chunks' parameter gradients in order.
#include "cpu/rows.h"
#include "math/column_sums.h"
#include "math/vector_math.h"
#include "ops/causal_conv1d/states.h"

namespace polykern::causal_conv1d {
namespace {

using namespace cpu;

constexpr int kSlab = 256, kTaps = kCausalConv1dMaxWidth;

template <class R>
struct VectorLanes {
  using Math = math::VectorMath<R>;
  int64_t channel;
  int count;

  Vec<R> read(const Strided<3>& from, int64_t row, int64_t step) const {
    return load_any<R>(from, from.offset(row, step, channel), count);
  }
  void write(const Strided<3>& to, int64_t row, int64_t step, Vec<R> value) const {
    store_any(to, to.offset(row, step, channel), count, value);
  }
  Vec<R> bias(const Inputs& in) const {
    return in.bias ? load_any<R>(in.bias, in.bias.offset(channel), count) : Vec<R>{};
  }
  Vec<R> weight(const Inputs& in, int tap) const {
    Strided<2> by_tap = in.weight;
    by_tap.strides[0] = in.weight.strides[1], by_tap.strides[1] = in.weight.strides[0];
    return load_any<R>(by_tap, by_tap.offset(tap, channel), count);
  }
};

template <class R>
class Window {
 public:
  using Rows = R[kTaps][kSlab];

  Window(const Inputs& in, int64_t first)
      : size(lesser<int64_t>(kSlab, in.channels - first)), in_(in), first_(first) {
    for (int i = 0; i < size; i += kLanes<R>) {
      store(bias_ + i, lanes(i).bias(in));
      for (int tap = 0; tap < in.width; ++tap) store(weights[tap] + i, lanes(i).weight(in, tap));
    }
  }

  void start(const Inputs::Segment& segment) {
    for (int64_t step = segment.begin - in_.width + 1; step < segment.begin; ++step) {
      for (int i = 0; i < size; i += kLanes<R>)
        store(inputs_[step & (kTaps - 1)] + i,
              input_at(in_, segment.sequence, segment.whole, step, lanes(i)));
    }
  }

  /// Reads the next step. Then calls `body(i, sum, taps)` for each vector, before its activation.
  template <class Body>
  POLYKERN_INLINE void advance(int64_t row, int64_t step, const Body& body) {
    read(in_.x, row, step, inputs_[step & (kTaps - 1)]);
    const int width = in_.width;
    const R* taps[kTaps];
    for (int tap = 0; tap < width; ++tap)
      taps[tap] = inputs_[(step - width + 1 + tap) & (kTaps - 1)];
    for (int i = 0, end = size; i < end; i += kLanes<R>) {
      Vec<R> sum = load(bias_ + i);
      for (int tap = 0; tap < width; ++tap) sum += load(weights[tap] + i) * load(taps[tap] + i);
      body(i, sum, taps);
    }
  }

  void read(const Strided<3>& from, int64_t row, int64_t step, R* to) const {
    read_row(from, from.offset(row, step, first_), size, to);
  }
  void write(const Strided<3>& to, int64_t row, int64_t step, const R* from) const {
    write_row(to, to.offset(row, step, first_), size, from);
  }

  /// Calls `body` with each segment of these tokens that is a sequence's, and zeroes `out`
  /// elsewhere.
  template <class Body>
  POLYKERN_INLINE void for_each_segment(int64_t token, int64_t end, const Strided<3>& out,
                                        const Body& body) {
    alignas(64) static constexpr R kZeros[kSlab] = {};
    while (token < end) {
      const Inputs::Segment segment = in_.segment_at(token, end);
      token += segment.end - segment.begin;
      if (segment.sequence >= 0) start(segment), body(segment);
      for (int64_t step = segment.begin; step < segment.end && segment.sequence < 0; ++step)
        write(out, segment.row, step, kZeros);
    }
  }

  const int size;
  alignas(64) Rows weights;

 private:
  VectorLanes<R> lanes(int i) const { return {first_ + i, lanes_for<R>(size - i)}; }

  const Inputs& in_;
  int64_t first_;
  alignas(64) Rows inputs_;
  alignas(64) R bias_[kSlab];
};

template <class R>
void forward_chunk(const Forward& pass, int64_t first, int64_t begin, int64_t end) {
  Window<R> window(pass, first);
  alignas(64) R y[kSlab];
  const bool silu = pass.silu;
  window.for_each_segment(begin, end, pass.y, [&](const Inputs::Segment& segment) {
    for (int64_t step = segment.begin; step < segment.end; ++step) {
      window.advance(segment.row, step, [&](int i, Vec<R> sum, const R* const*) {
        store(y + i, silu ? math::VectorActivations<R>::silu(sum) : sum);
      });
      window.write(pass.y, segment.row, step, y);
    }
  });
}

/// `partials` takes the weight's gradient and then the bias's.
template <class R>
void backward_chunk(const Backward& pass, int64_t first, int64_t begin, int64_t end, R* partials) {
  Window<R> window(pass, first);
  alignas(64) R grads[kTaps][kSlab], grad_x[kSlab], shares[kTaps + 1][kSlab] = {};
  const int width = pass.width, size = window.size;
  const bool silu = pass.silu;
  window.for_each_segment(begin, end, pass.grad_x, [&](const Inputs::Segment& segment) {
    for (int64_t step = segment.begin; step < segment.end + width - 1; ++step) {
      R* grad = grads[step & (kTaps - 1)];
      const bool own = step < segment.end;
      if (step < segment.whole.end) {
        window.read(pass.grad_y, segment.row, step, grad);
        window.advance(segment.row, step, [&](int i, Vec<R> sum, const R* const* taps) {
          Vec<R> g = load(grad + i);
          if (silu)
            store(grad + i,
                  g *= math::VectorActivations<R>::with_slope(sum, Activation::silu).slope);
          if (!own) return;
          for (int tap = 0; tap < width; ++tap)
            store(shares[tap] + i, load(shares[tap] + i) + g * load(taps[tap] + i));
          store(shares[kTaps] + i, load(shares[kTaps] + i) + g);
        });
      } else {
        std::memset(grad, 0, sizeof grads[0]);
      }
      if (step - width + 1 < segment.begin) continue;
      for (int i = 0; i < size; i += kLanes<R>) {
        Vec<R> sum{};
        for (int tap = 0; tap < width; ++tap)
          sum += load(window.weights[tap] + i) * load(grads[(step - tap) & (kTaps - 1)] + i);
        store(grad_x + i, sum);
      }
      window.write(pass.grad_x, segment.row, step - width + 1, grad_x);
    }
  });
  for (int i = 0; i < size; ++i) {
    for (int tap = 0; tap < width; ++tap) partials[(first + i) * width + tap] = shares[tap][i];
    partials[pass.channels * width + first + i] = shares[kTaps][i];
  }
}

int64_t chunks_of(const Inputs& in) {
  return ceil_div(in.sequences.rows * in.sequences.length, 256);
}

/// Calls `body(chunk, first channel, first token, end)`, and then finishes each sequence.
template <class R, class Pass, class Body>
void run(const Pass& pass, const Context& context, bool has_states, const Body& body) {
  const int64_t tokens = pass.sequences.rows * pass.sequences.length, chunks = chunks_of(pass),
                slabs = ceil_div(pass.channels, kSlab);
  parallel_for(
      context, threads_for(context, 4 * tokens * pass.channels), chunks * slabs, [&](int64_t task) {
        const int64_t chunk = task / slabs;
        body(chunk, task % slabs * kSlab, tokens * chunk / chunks, tokens * (chunk + 1) / chunks);
      });
  if (!has_states) return;
  parallel_ranges(
      context, pass.sequences.count, pass.channels * pass.width, [&](int64_t begin, int64_t end) {
        for (int64_t sequence = begin; sequence < end; ++sequence) {
          for (int64_t channel = 0; channel < pass.channels; channel += kLanes<R>)
            finish_sequence(pass, sequence,
                            VectorLanes<R>{channel, lanes_for<R>(pass.channels - channel)});
        }
      });
}

}  // namespace

template <Isa>
void run_cpu(const Forward& pass, const Context& context) {
  with_real_type(pass.x.dtype, [&]<class R>(R) {
    run<R>(pass, context, bool(pass.final_state),
           [&](int64_t, int64_t first, int64_t begin, int64_t end) {
             forward_chunk<R>(pass, first, begin, end);
           });
  });
}

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  const int64_t chunks = chunks_of(pass), taps = pass.channels * pass.width,
                pitch = taps + pass.channels;
  with_real_type(pass.x.dtype, [&]<class R>(R) {
    R* partials = workspace.take<R>(chunks * pitch);
    if (workspace.counting()) return;
    run<R>(pass, context, pass.grad_final_state || pass.grad_initial_state,
           [&](int64_t chunk, int64_t first, int64_t begin, int64_t end) {
             backward_chunk(pass, first, begin, end, partials + chunk * pitch);
           });
    math::sum_columns_cpu<kIsa>({{partials, kRealDType<R>, chunks, taps, pitch}, pass.grad_weight},
                                context);
    if (pass.grad_bias)
      math::sum_columns_cpu<kIsa>(
          {{partials + taps, kRealDType<R>, chunks, pass.channels, pitch}, pass.grad_bias},
          context);
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&);
template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::causal_conv1d
