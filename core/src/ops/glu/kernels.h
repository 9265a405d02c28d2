// glu's kernels, and the arguments in the form that they read.
#pragma once

#include "math/activations.h"
#include "polykern/ops/glu.h"
#include "runtime/isa.h"
#include "runtime/rows_view.h"

namespace polykern::glu {

/// Every matrix has F columns. The forward pass has no gradients.
struct Pass {
  RowsView gate, up, out;
  RowsView grad_out = {}, grad_gate = {}, grad_up = {};
  Activation activation;

  explicit Pass(const Glu& op);
  explicit Pass(const GluBackward& op);

  template <class Body>
  POLYKERN_KERNEL_INLINE void with_activation(const Body& body) const {
    math::with_activation<Activation::silu, Activation::gelu_tanh, Activation::gelu,
                          Activation::relu, Activation::sigmoid>(activation, body);
  }
};

template <Isa>
void run_cpu(const Pass& pass, const Context& context);
void run_gpu(const Pass& pass, const Context& context);

}  // namespace polykern::glu
