// causal_conv1d's kernels, and the arguments in the form that they read.
#pragma once

#include "polykern/ops/causal_conv1d.h"
#include "runtime/isa.h"
#include "runtime/pooled_sequences.h"
#include "runtime/workspace.h"

namespace polykern::causal_conv1d {

/// Tokens are indexed [row, step, channel], and states [row, age, channel] with the oldest first.
struct Inputs : PooledSequences {
  Strided<3> x, initial_state;
  Strided<2> weight;
  Strided<1> bias;
  int64_t channels;
  int width;
  int64_t kept;  ///< The steps in a state.
  bool silu;
  Faults faults = {};

  Inputs(const CausalConv1dInputs& op, const TensorView& initial_state, const TensorView& valid);

  /// Steps of one row that all belong to one sequence, or that are all padding.
  struct Segment {
    int64_t row, begin, end;
    int64_t sequence;  ///< Negative for padding.
    Span whole;
  };

  /// The segment from a token on, counting through all rows. It ends by `limit`, and is never
  /// empty.
  POLYKERN_INLINE Segment segment_at(int64_t token, int64_t limit) const {
    const int64_t row = token / sequences.length, step = token - row * sequences.length;
    const int64_t end = lesser(sequences.length, step + limit - token),
                  sequence = sequences.first_after(row, step);
    if (sequence >= sequences.end_in(row)) return {row, step, end, -1, {}};
    const Span whole = sequences.span(sequence);
    if (step < whole.begin) return {row, step, lesser(end, whole.begin), -1, {}};
    if (step >= whole.end) return {row, step, step + 1, -1, {}};
    return {row, step, lesser(end, whole.end), state_row(sequence) < 0 ? -1 : sequence, whole};
  }
};

struct Forward : Inputs {
  Strided<3> y, final_state;

  explicit Forward(const CausalConv1d& op);
  explicit Forward(const CausalConv1dDecode& op);
};

struct Backward : Inputs {
  Strided<3> grad_y, grad_final_state, grad_x, grad_initial_state;
  Strided<1> grad_weight, grad_bias;  ///< The first is flat.

  explicit Backward(const CausalConv1dBackward& op);
};

template <Isa>
void run_cpu(const Forward& pass, const Context& context);
template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace);
void run_gpu(const Forward& pass, const Context& context, Workspace& workspace);
void run_gpu(const Backward& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::causal_conv1d
