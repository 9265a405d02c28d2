// The norms' kernels, and the arguments in the form that they read. rope uses them too.
#pragma once

#include "polykern/ops/norm.h"
#include "runtime/isa.h"
#include "runtime/rows_view.h"
#include "runtime/workspace.h"

namespace polykern {
class Checks;
}

namespace polykern::norm {

struct Inputs {
  RowsView x = {};  ///< In the backward pass, what was normalised.
  RowsView gate = {};
  Strided<1> weight = {}, bias = {};
  double eps = 0, offset = 0;
  bool centered = false;
  Activation gate_activation = Activation::silu;
};

struct Forward : Inputs {
  RowsView residual, y, total;

  Forward(const Inputs& inputs, const RowsView& y) : Inputs(inputs), y(y) {}
  Forward(const Inputs& inputs, const NormTensors& op);
  explicit Forward(const RmsNorm& op);
  explicit Forward(const LayerNorm& op);
};

/// grad_x may be grad_y.
struct Backward : Inputs {
  RowsView grad_y, grad_total, grad_x, grad_residual, grad_gate;
  Strided<1> grad_weight = {}, grad_bias = {};

  Backward(const Inputs& inputs, const RowsView& grad_y, const RowsView& grad_x,
           const Strided<1>& grad_weight)
      : Inputs(inputs), grad_y(grad_y), grad_x(grad_x), grad_weight(grad_weight) {}
  Backward(const Inputs& inputs, const NormGradients& op);
  explicit Backward(const RmsNormBackward& op);
  explicit Backward(const LayerNormBackward& op);
};

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace);
template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace);
void run_gpu(const Forward& pass, const Context& context);
void run_gpu(const Backward& pass, const Context& context, Workspace& workspace);

/// These are members of the operator's struct.
void check_eps(const double& eps, const Checks& checks);
void check_offset(const double& offset, const Checks& checks);

}  // namespace polykern::norm
