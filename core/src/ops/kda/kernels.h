// KDA's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/kda.h"
#include "runtime/isa.h"
#include "runtime/pooled_sequences.h"
#include "runtime/workspace.h"

namespace polykern::kda {

/// Up to this many steps, going token by token is faster than chunks.
constexpr int kRecurrentSteps = 16;

/// Tokens are indexed [row, step, head, channel], and states [row, head, key, value].
struct Inputs : PooledSequences {
  static constexpr bool kFlushesDenormals = true;

  int heads, value_heads;
  int group;  // Value heads for each query and key head.
  int key_size, value_size;
  Strided<4> q, k, v, g, initial_state;
  Strided<3> beta;
  Strided<1> log_rate;
  Strided<2> gate_bias;  // [head, channel]
  double scale, lower_bound, beta_scale;
  KdaGate gate;
  bool gate_per_head, l2norm, beta_sigmoid;
  Strided<2> draft_indices = {};
  int drafts = 0;
  Faults faults = {};  // On a GPU.
  /// Unless it is negative, sequences of at most this many steps are for the GPU's recurrent
  /// kernel, and so are those that keep drafts.
  int recurrent_steps = -1;

  Inputs(const KdaInputs& op, const TensorView& initial_state, const TensorView& valid);

  /// The row of the pool that gets the state after a sequence's step, or -1.
  POLYKERN_INLINE int64_t draft_row(int64_t sequence, int64_t step) const {
    const int64_t row = step < drafts ? draft_indices.integer(sequence, step) : -1;
    return row >= 0 && row < pool_size ? row : -1;
  }

  /// How many of a sequence's first steps must be taken one at a time.
  POLYKERN_INLINE int draft_steps(int64_t sequence) const {
    int steps = drafts;
    while (steps > 0 && draft_row(sequence, steps - 1) < 0) --steps;
    return steps;
  }

  POLYKERN_INLINE bool is_chunked(int64_t sequence) const {
    if (recurrent_steps < 0) return true;
    const Span steps = span(sequence);
    return steps.end - steps.begin > recurrent_steps && draft_steps(sequence) == 0;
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

void forward_recurrent(const Forward& pass, const Context& context);

/// The most key channels whose tiles fit the card's shared memory.
constexpr int kMostTensorCoreKeys = POLYKERN_HIP ? 128 : kKdaMaxHeadSize;

/// What the chunked GPU kernels multiply in.
enum class Products { tensor_cores, float32 };

void run_chunked(Products, const Forward& pass, const Context& context, Workspace& workspace);
void run_chunked(Products, const Backward& pass, const Context& context, Workspace& workspace);

/// Decides on the device which sequences are chunked, and which go token by token.
void forward_mixed(Products, Forward pass, const Context& context, Workspace& workspace);

/// Whether each head's row can move 16 bytes at a time, given a size that is a multiple of 8, and
/// the bytes from one token to the next fit an int.
bool has_aligned_rows(const Strided<4>& tensor);

}  // namespace polykern::kda
