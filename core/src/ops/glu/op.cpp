#include "ops/glu/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

/// Without a second tensor, the two are the halves of the first.
std::pair<RowsView, RowsView> gate_and_up(const TensorView& first, const TensorView& second) {
  RowsView gate(first);
  if (second) return {gate, RowsView(second)};
  gate.size /= 2;
  RowsView up = gate;
  up.elements.data =
      static_cast<char*>(gate.elements.data) + gate.size * gate.stride() * size_of(gate.dtype());
  return {gate, up};
}

}  // namespace

glu::Pass::Pass(const Glu& op) : out(op.out), activation(Activation{op.activation}) {
  std::tie(gate, up) = gate_and_up(op.gate, op.up);
}

glu::Pass::Pass(const GluBackward& op)
    : out(op.recomputed), grad_out(op.grad_out), activation(Activation{op.activation}) {
  std::tie(gate, up) = gate_and_up(op.gate, op.up);
  std::tie(grad_gate, grad_up) = gate_and_up(op.grad_gate, op.grad_up);
}

template <>
void check(const Glu&, Checks&) {}

template <>
void check(const GluBackward&, Checks&) {}

POLYKERN_PASS(Glu, glu::Pass);
POLYKERN_PASS(GluBackward, glu::Pass);
POLYKERN_PLAN(Glu, "gpu_rows", glu::run_gpu, glu::run_cpu);
POLYKERN_PLAN(GluBackward, "gpu_rows", glu::run_gpu, glu::run_cpu);

}  // namespace polykern
