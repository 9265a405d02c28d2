// wkv's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/wkv.h"
#include "runtime/isa.h"
#include "runtime/sequences.h"
#include "runtime/workspace.h"

namespace polykern::wkv {

struct Inputs {
  Sequences sequences;
  int64_t channels;
  Strided<1> time_decay, time_first;
  Strided<3> k, v, state;
  bool decay_is_w;

  POLYKERN_INLINE explicit Inputs(const WkvInputs& op)
      : sequences(op.k.size(-3), op.k.size(-2), op.cu_seqlens, op.valid),
        channels(op.k.size(-1)),
        time_decay(op.time_decay),
        time_first(op.time_first),
        k(op.k),
        v(op.v),
        state(op.state),
        decay_is_w(op.decay_is_w) {}
};

struct Forward : Inputs {
  Strided<3> y, final_state;
  Strided<4> checkpoints;

  POLYKERN_INLINE explicit Forward(const Wkv& op)
      : Inputs(op), y(op.y), final_state(op.final_state), checkpoints(op.checkpoints) {}
};

/// Where the gradients of time_decay and time_first go.
struct ParameterOutputs {
  Strided<2> grads[2];
  int64_t rows, channels;
  bool add;

  POLYKERN_INLINE explicit ParameterOutputs(const WkvBackward& op)
      : grads{op.grad_time_decay, op.grad_time_first},
        rows(op.grad_time_decay.size(-2)),
        channels(op.k.size(-1)),
        add(op.add_parameter_grads) {}
};

struct Backward : Inputs {
  Strided<4> checkpoints;
  Strided<3> grad_y, grad_final_state, grad_k, grad_v, grad_state;

  POLYKERN_INLINE explicit Backward(const WkvBackward& op)
      : Inputs(op),
        checkpoints(op.checkpoints),
        grad_y(op.grad_y),
        grad_final_state(op.grad_final_state),
        grad_k(op.grad_k),
        grad_v(op.grad_v),
        grad_state(op.grad_state) {}
};

template <Isa>
void forward_cpu(const Wkv& op, const Context& context, Workspace& workspace);
template <Isa>
void backward_cpu(const WkvBackward& op, const Context& context, Workspace& workspace);

void forward_gpu(const Wkv& op, const Context& context, Workspace& workspace);
void backward_gpu(const WkvBackward& op, const Context& context, Workspace& workspace);

}  // namespace polykern::wkv
