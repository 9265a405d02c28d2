// KDA's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/kda.h"
#include "runtime/isa.h"
#include "runtime/sequences.h"
#include "runtime/workspace.h"

namespace polykern::kda {

/// Tokens are indexed [row, step, head, channel], and states [row, head, key, value].
struct Inputs {
  static constexpr bool kFlushesDenormals = true;

  Sequences sequences;
  int heads, value_heads;
  int group;  // Value heads for each query and key head.
  int key_size, value_size;
  Strided<4> q, k, v, g, initial_state;
  Strided<3> beta;
  Strided<1> log_rate;
  Strided<2> gate_bias;  // [head, channel]
  Strided<1> state_indices;
  int64_t pool_size;
  double scale, lower_bound, beta_scale;
  KdaGate gate;
  bool gate_per_head, l2norm, beta_sigmoid;
  Faults faults = {};  // On a GPU.

  Inputs(const KdaInputs& op, const TensorView& initial_state, const TensorView& valid);

  /// The sequence's row in the pool of states, or -1 if it is padding.
  POLYKERN_INLINE int64_t state_row(int64_t sequence) const {
    if (!state_indices) return sequence;
    const int64_t row = state_indices.integer(sequence);
    return row >= 0 && row < pool_size ? row : -1;
  }

  /// Empty for padding.
  POLYKERN_INLINE Span span(int64_t sequence) const {
    const Span steps = sequences.span(sequence);
    return {steps.begin, state_row(sequence) < 0 ? steps.begin : steps.end};
  }

  POLYKERN_INLINE bool may_have_padding() const {
    return sequences.packed() || sequences.valid || state_indices;
  }

  POLYKERN_INLINE bool is_padding(int64_t row, int64_t step) const {
    const int64_t sequence = sequences.first_after(row, step);
    if (sequence >= sequences.end_in(row)) return true;
    const Span steps = span(sequence);
    return step < steps.begin || step >= steps.end;
  }
};

struct Forward : Inputs {
  Strided<4> out, final_state;
  bool in_place;  // The initial and final states are one pool.

  explicit Forward(const Kda& op);
  explicit Forward(const KdaDecode& op);
};

struct Gradients {
  Strided<4> out, final_state;
  Strided<4> q, k, v, g, beta, initial_state;
  Strided<1> log_rate;
  Strided<2> gate_bias;

  Gradients() = default;
  explicit Gradients(const KdaBackward& op);
};

struct Backward : Inputs {
  Gradients grads;

  explicit Backward(const KdaBackward& op);
};

/// The greatest gate inside the sequences, or 0 if none is positive. `in` is in host memory.
double greatest_gate(const Inputs& in, const Context& context);

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace);
template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace);

void forward_recurrent(const Forward& pass, const Context& context, Workspace& workspace);

/// What the chunked GPU kernels multiply in.
enum class Products { tensor_cores, float32 };

void run_chunked(Products, const Forward& pass, const Context& context, Workspace& workspace);
void run_chunked(Products, const Backward& pass, const Context& context, Workspace& workspace);

/// Whether each head's row can move 16 bytes at a time, given a size that is a multiple of 8.
bool has_aligned_rows(const Strided<4>& tensor);

}  // namespace polykern::kda
