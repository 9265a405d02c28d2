#include <cmath>

#include "ops/norm/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace norm {
namespace {

Inputs options_of(const RmsNormOptions& op) {
  return {.gate = RowsView(op.gate),
          .eps = op.eps,
          .offset = op.offset,
          .gate_activation = Activation{op.gate_activation}};
}

Inputs options_of(const LayerNormOptions& op) {
  return {.bias = op.bias, .eps = op.eps, .centered = true};
}

void check_total(const TensorView& rows, const TensorView& wide, const Checks& checks) {
  const bool half = size_of(rows.dtype) == 2;
  if (wide && wide.dtype != rows.dtype && !(half && wide.dtype == DType::float32))
    checks.fail<TypeError>(&wide, "must be ", rows.dtype, " like x", half ? ", or float32" : "",
                           ", got ", wide.dtype);
}

void check_gradients(const NormGradients& op, const Checks& checks) {
  if (!op.x && !op.total) checks.fail<TypeError>(&op.x, "must be a tensor without total, got None");
  if (op.grad_residual && (!op.total || op.total.dtype == op.grad_y.dtype))
    checks.fail(&op.grad_residual, "must be None unless total is wider than x, got a tensor");
  check_total(op.grad_y, op.total, checks);
}

}  // namespace

void check_eps(const double& eps, const Checks& checks) {
  if (!(eps >= 0) || std::isinf(float(eps)))
    checks.fail(&eps, "must be finite and at least 0, got ", eps);
}

void check_offset(const double& offset, const Checks& checks) {
  if (!std::isfinite(float(offset))) checks.fail(&offset, "must be finite, got ", offset);
}

Forward::Forward(const Inputs& inputs, const NormTensors& op)
    : Inputs(inputs), residual(op.residual), y(op.y), total(op.total) {
  x = RowsView(op.x), weight = op.weight;
}
Forward::Forward(const RmsNorm& op) : Forward(options_of(op), op) {}
Forward::Forward(const LayerNorm& op) : Forward(options_of(op), op) {}

Backward::Backward(const Inputs& inputs, const NormGradients& op)
    : Inputs(inputs),
      grad_y(op.grad_y),
      grad_total(op.grad_total),
      grad_x(op.grad_x),
      grad_residual(op.grad_residual),
      grad_weight(op.grad_weight) {
  x = RowsView(op.total ? op.total : op.x), weight = op.weight;
}
Backward::Backward(const RmsNormBackward& op) : Backward(options_of(op), op) {
  grad_gate = RowsView(op.grad_gate);
}
Backward::Backward(const LayerNormBackward& op) : Backward(options_of(op), op) {
  grad_bias = op.grad_bias;
}

}  // namespace norm

template <>
void check(const RmsNorm& op, Checks& checks) {
  norm::check_total(op.x, op.residual, checks);
  norm::check_eps(op.eps, checks), norm::check_offset(op.offset, checks);
}

template <>
void check(const RmsNormBackward& op, Checks& checks) {
  norm::check_gradients(op, checks);
  norm::check_eps(op.eps, checks), norm::check_offset(op.offset, checks);
}

template <>
void check(const LayerNorm& op, Checks& checks) {
  norm::check_total(op.x, op.residual, checks);
  norm::check_eps(op.eps, checks);
}

template <>
void check(const LayerNormBackward& op, Checks& checks) {
  norm::check_gradients(op, checks);
  norm::check_eps(op.eps, checks);
}

#define POLYKERN_NORM(Op, Pass)  \
  POLYKERN_PASS(Op, norm::Pass); \
  POLYKERN_PLAN(Op, "gpu_rows", norm::run_gpu, norm::run_cpu)

POLYKERN_NORM(RmsNorm, Forward);
POLYKERN_NORM(RmsNormBackward, Backward);
POLYKERN_NORM(LayerNorm, Forward);
POLYKERN_NORM(LayerNormBackward, Backward);

}  // namespace polykern
