// RWKV-4's recurrence. A task takes one sequence and a slab of channels, and walks along time with
// the slab's vectors side by side, which keeps reads contiguous and hides the recurrence's
// latency. The backward walks from checkpoint to checkpoint in reverse, replaying the steps
// between. Parameter gradients are kept apart by sequence and added in order, so threads change no
// bits.
#include "cpu/math.h"
#include "cpu/padding.h"
#include "ops/wkv/kernels.h"
#include "ops/wkv/recurrence.h"
#include "runtime/denormals.h"

namespace polykern::wkv {
namespace {

using namespace cpu;

template <class R>
struct VectorMath {
  using Scalar = R;
  using Value = Vec<R>;
  using Bits = BitsOf<Value>;

  POLYKERN_INLINE static Value exp(Value x) { return cpu::exp(x); }
  POLYKERN_INLINE static Value exp_of_negative(Value x) { return cpu::exp(x); }
  POLYKERN_INLINE static Value reciprocal(Value x) { return 1 / x; }
  POLYKERN_INLINE static Value abs(Value x) { return Value(Bits(x) & ~Bits(-Value{})); }
  POLYKERN_INLINE static Bits sign_bit(Value x) { return Bits(x) < 0; }
};

/// One vector of channels in one sequence: where its values lie, and its recurrence.
template <class T>
struct Column {
  using R = Real<T>;
  using V = Vec<T>;
  using Rule = Recurrence<VectorMath<R>>;

  int64_t sequence, row, channel;
  int lanes;
  Rule rule;

  Column() = default;
  Column(const Inputs& in, int64_t sequence, int64_t channel)
      : sequence(sequence),
        row(in.sequences.row_of(sequence)),
        channel(channel),
        lanes(lanes_for<T>(in.channels - channel)),
        rule(Rule::of(load_any<R>(in.time_decay, in.time_decay.offset(channel), lanes),
                      load_any<R>(in.time_first, in.time_first.offset(channel), lanes),
                      in.decay_is_w)) {}

  Triple<V> read_triple(const Strided<3>& states, const Triple<V>& if_absent) const {
    if (!states) return if_absent;
    const auto part = [&](int i) {
      return load(states.at<R>(sequence, i, channel), states.inner_stride(), lanes);
    };
    return {part(0), part(1), part(2)};
  }

  void write_triple(const Strided<3>& states, const Triple<V>& triple) const {
    if (!states) return;
    const V parts[] = {triple.a, triple.b, triple.p};
    for (int i = 0; i < 3; ++i) {
      store(states.at<R>(sequence, i, channel), states.inner_stride(), lanes, parts[i]);
    }
  }

  Triple<V> initial(const Inputs& in) const { return read_triple(in.state, Rule::empty_triple()); }

  /// The checkpoint that holds the state on entering `step`.
  R* checkpoint(const Strided<4>& checkpoints, int64_t step, int part) const {
    return checkpoints.at<R>(row, step / kWkvCheckpointSteps - 1, part, channel);
  }

  State<V> read_checkpoint(const Strided<4>& checkpoints, int64_t step) const {
    const auto part = [&](int i) { return load(checkpoint(checkpoints, step, i), 1, lanes); };
    return {part(0), part(1), part(2), part(3)};
  }

  void write_checkpoint(const Strided<4>& checkpoints, int64_t step, const State<V>& state) const {
    const V parts[] = {state.a, state.b, state.key, state.age};
    for (int i = 0; i < 4; ++i) store(checkpoint(checkpoints, step, i), 1, lanes, parts[i]);
  }
};

/// One step of a slab of a [B,T,C] tensor.
template <class T>
struct SlabRow {
  T* first;
  int64_t stride, step_stride;

  POLYKERN_INLINE SlabRow(const Strided<3>& tensor, const Column<T>& column, int64_t step)
      : first(tensor.at<T>(column.row, step, column.channel)),
        stride(tensor.inner_stride()),
        step_stride(tensor.strides[1]) {}

  /// Rows are too far apart for the hardware to foresee, so the row `ahead` is fetched as well.
  POLYKERN_INLINE T* vector(int index, int ahead) const {
    T* address = first + index * kLanes<T> * stride;
    __builtin_prefetch(
        reinterpret_cast<void*>(intptr_t(address) + ahead * step_stride * sizeof(T)));
    return address;
  }
  POLYKERN_INLINE Vec<T> read(int index, int lanes, int ahead) const {
    return load(vector(index, ahead), stride, lanes);
  }
  POLYKERN_INLINE void write(int index, int lanes, int ahead, Vec<T> value) const {
    store(vector(index, ahead), stride, lanes, value);
  }
};

constexpr int kForwardVectors = 2048 / kVectorBytes;
// The backward keeps five vectors for each step of a block, and those should stay in cache.
constexpr int kBackwardVectors = 256 / kVectorBytes;
constexpr int kAhead = 4;

template <class T>
void forward_slab(const Forward& call, const Column<T>* columns, int count) {
  using Rule = typename Column<T>::Rule;
  const Span span = call.sequences.span(columns->sequence);
  State<Vec<T>> states[kForwardVectors];
  for (int i = 0; i < count; ++i) states[i] = Rule::open(columns[i].initial(call));

  for (int64_t step = span.begin; step < span.end; ++step) {
    const SlabRow<T> k(call.k, *columns, step), v(call.v, *columns, step);
    const auto read = [&](const SlabRow<T>& row, int i) {
      return row.read(i, columns[i].lanes, kAhead);
    };
    if (call.y) {
      const SlabRow<T> y(call.y, *columns, step);
      for (int i = 0; i < count; ++i)
        y.write(i, columns[i].lanes, kAhead,
                columns[i].rule.step(states[i], read(k, i), read(v, i)));
    } else {
      for (int i = 0; i < count; ++i) columns[i].rule.advance(states[i], read(k, i), read(v, i));
    }
    if (call.checkpoints && (step + 1) % kWkvCheckpointSteps == 0) {
      for (int i = 0; i < count; ++i) {
        columns[i].write_checkpoint(call.checkpoints, step + 1, states[i]);
      }
    }
  }

  for (int i = 0; i < count; ++i) {
    const Column<T>& column = columns[i];
    column.write_triple(call.final_state, span.begin < span.end ? column.rule.close(states[i])
                                                                : column.initial(call));
  }
}

/// Takes `adjoints` from the end of `block`, which lies between two checkpoints, to its start.
template <class T>
void backward_block(const Backward& call, const Column<T>* columns, int count, Span span,
                    Span block, Triple<Vec<T>>* adjoints, ParameterGrads<Vec<T>>* totals) {
  using Rule = typename Column<T>::Rule;
  using V = Vec<T>;
  State<V> states[kBackwardVectors];
  ParameterGrads<V> grads[kBackwardVectors] = {};
  Step<V> steps[kWkvCheckpointSteps][kBackwardVectors];
  for (int i = 0; i < count; ++i) {
    states[i] = block.begin == span.begin
                    ? Rule::open(columns[i].initial(call))
                    : columns[i].read_checkpoint(call.checkpoints, block.begin);
  }

  constexpr int ahead = 2 * kAhead;
  for (int64_t step = block.begin; step < block.end; ++step) {
    const SlabRow<T> k(call.k, *columns, step), v(call.v, *columns, step);
    const SlabRow<T> grad_y(call.grad_y, *columns, step);
    for (int i = 0; i < count; ++i) {
      const int lanes = columns[i].lanes;
      steps[step - block.begin][i] =
          columns[i].rule.record(states[i], grads[i], k.read(i, lanes, ahead),
                                 v.read(i, lanes, ahead), grad_y.read(i, lanes, ahead));
    }
  }

  for (int i = 0; i < count; ++i) {
    if (block.end == span.end) {
      adjoints[i] = columns[i].rule.close_backward(states[i], adjoints[i], grads[i]);
    } else {
      Rule::hand_over(grads[i], states[i],
                      columns[i].read_checkpoint(call.checkpoints, block.end).age);
    }
    Rule::settle(grads[i], adjoints[i]);
    totals[i].w += grads[i].w;
    totals[i].u += grads[i].u;
  }

  for (int64_t step = block.end - 1; step >= block.begin; --step) {
    if (!call.grad_k) {
      for (int i = 0; i < count; ++i) Rule::move_back(adjoints[i], steps[step - block.begin][i]);
      continue;
    }
    const SlabRow<T> grad_k(call.grad_k, *columns, step), grad_v(call.grad_v, *columns, step);
    for (int i = 0; i < count; ++i) {
      V by_k, by_v;
      Rule::unwind(adjoints[i], steps[step - block.begin][i], by_k, by_v);
      grad_k.write(i, columns[i].lanes, -2 * ahead, by_k);
      grad_v.write(i, columns[i].lanes, -2 * ahead, by_v);
    }
  }
}

/// `partials` is [N,2,C].
template <class T>
void backward_slab(const Backward& call, const Column<T>* columns, int count, Real<T>* partials) {
  const Span span = call.sequences.span(columns->sequence);
  Triple<Vec<T>> adjoints[kBackwardVectors];
  ParameterGrads<Vec<T>> totals[kBackwardVectors] = {};
  for (int i = 0; i < count; ++i) {
    adjoints[i] = columns[i].read_triple(call.grad_final_state, Triple<Vec<T>>());
  }

  for (int64_t end = span.end; end > span.begin;) {
    const int64_t begin =
        greater(span.begin, (end - 1) / kWkvCheckpointSteps * kWkvCheckpointSteps);
    backward_block(call, columns, count, span, {begin, end}, adjoints, totals);
    end = begin;
  }

  for (int i = 0; i < count; ++i) {
    const Column<T>& column = columns[i];
    if (span.begin < span.end) {
      adjoints[i] = column.rule.open_backward(column.initial(call), adjoints[i]);
    }
    column.write_triple(call.grad_state, adjoints[i]);
    Real<T>* partial = partials + 2 * column.sequence * call.channels + column.channel;
    store(partial, 1, column.lanes, totals[i].w * column.rule.w);
    store(partial + call.channels, 1, column.lanes, totals[i].u);
  }
}

/// Calls `body(columns, count)` for every slab of up to `MostVectors` of every sequence.
template <class T, int MostVectors, class Body>
void for_each_slab(const Context& context, const Inputs& in, const Body& body) {
  const int64_t sequences = in.sequences.count, vectors = ceil_div(in.channels, kLanes<T>);
  if (sequences == 0 || vectors == 0) return;
  const int threads =
      threads_for(context, 4 * in.sequences.rows * in.sequences.length * in.channels);
  // Packed sequences may be uneven, so one of them alone must be able to occupy every thread.
  const int64_t wanted = ceil_div(2 * threads, in.sequences.rows);
  const int64_t slabs = clamped(wanted, ceil_div(vectors, MostVectors), vectors);
  parallel_for(context, threads, sequences * slabs, [&](int64_t task) {
    const int64_t slab = task % slabs, first = vectors * slab / slabs;
    const int count = vectors * (slab + 1) / slabs - first;
    Column<T> columns[MostVectors];
    for (int i = 0; i < count; ++i) columns[i] = {in, task / slabs, (first + i) * kLanes<T>};
    body(columns, count);
  });
}

template <class R>
void sum_partials(const Context& context, const ParameterOutputs& out, const R* partials,
                  int64_t sequences) {
  const int64_t vectors = ceil_div(out.channels, kLanes<R>);
  const int64_t terms = out.rows == 1 ? sequences : 1;
  parallel_ranges(context, out.rows * 2 * vectors, terms * kLanes<R>, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      const int64_t row = i / vectors / 2, which = i / vectors % 2;
      const int64_t channel = i % vectors * kLanes<R>;
      const int lanes = lanes_for<R>(out.channels - channel);
      const Strided<2>& grad = out.grads[which];
      Vec<R> sum = out.add ? load_any<R>(grad, grad.offset(row, channel), lanes) : Vec<R>{};
      for (int64_t term = row; term < row + terms; ++term) {
        sum += load(partials + (2 * term + which) * out.channels + channel, 1, lanes);
      }
      store_any(grad, grad.offset(row, channel), lanes, sum);
    }
  });
}

}  // namespace

template <Isa>
void forward_cpu(const Wkv& op, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const Forward call(op);
  const FlushDenormals flushing;
  with_float_type(op.k.dtype, [&]<class T>(T) {
    if (call.checkpoints && (op.cu_seqlens || op.valid)) {
      std::memset(call.checkpoints.data, 0, op.checkpoints.elements() * sizeof(Real<T>));
    }
    zero_padding(context, call.sequences, call.y.unsqueezed(2), 1, call.channels);
    for_each_slab<T, kForwardVectors>(context, call, [&](const Column<T>* columns, int count) {
      forward_slab(call, columns, count);
    });
  });
}

template <Isa>
void backward_cpu(const WkvBackward& op, const Context& context, Workspace& workspace) {
  const Backward call(op);
  const FlushDenormals flushing;
  with_float_type(op.k.dtype, [&]<class T>(T) {
    auto* partials = workspace.take<Real<T>>(call.sequences.count * 2 * call.channels);
    if (workspace.counting()) return;
    zero_padding(context, call.sequences, call.grad_k.unsqueezed(2), 1, call.channels);
    zero_padding(context, call.sequences, call.grad_v.unsqueezed(2), 1, call.channels);
    for_each_slab<T, kBackwardVectors>(context, call, [&](const Column<T>* columns, int count) {
      backward_slab(call, columns, count, partials);
    });
    sum_partials(context, ParameterOutputs(op), partials, call.sequences.count);
  });
}

template void forward_cpu<kIsa>(const Wkv&, const Context&, Workspace&);
template void backward_cpu<kIsa>(const WkvBackward&, const Context&, Workspace&);

}  // namespace polykern::wkv
