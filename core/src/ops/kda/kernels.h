// KDA's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/kda.h"
#include "runtime/isa.h"
#include "runtime/pooled_sequences.h"
#include "runtime/workspace.h"

namespace polykern::kda {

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
  Faults faults = {};  // On a GPU.

  Inputs(const KdaInputs& op, const TensorView& initial_state, const TensorView& valid);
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
