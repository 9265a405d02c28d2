#include "ops/rope/normed.h"

namespace polykern::rope {

Normed::Normed(const NormRope& op)
    : rotation{.q = op.q,
               .k = op.k,
               .v = op.v,
               .q_out = op.q_out,
               .k_out = op.k_out,
               .v_out = op.v_out} {
  fill(op);
}

Normed::Normed(const NormRopeBackward& op)
    : rotation{.q = op.grad_q_out,
               .k = op.grad_k_out,
               .v = op.grad_v_out,
               .q_out = op.grad_q,
               .k_out = op.grad_k,
               .v_out = op.grad_v,
               .transposed = true} {
  fill(op);
  tensors[0].grad_weight = op.grad_q_weight;
  tensors[1].grad_weight = op.grad_k_weight;
  tensors[2].grad_weight = op.grad_v_weight;
}

void Normed::fill(const NormRopeInputs& op) {
  rotation.cos = op.cos, rotation.sin = op.sin, rotation.positions = op.positions;
  rotation.interleaved = op.interleaved, rotation.base = op.base,
  rotation.rotary_dim = op.rotary_dim;
  const auto tensor = [&](const TensorView& x, const TensorView& weight, const TensorView& from,
                          const TensorView& to) {
    const norm::Inputs inputs{
        .x = RowsView(x), .weight = weight, .eps = op.eps, .offset = op.norm_offset};
    return Tensor{inputs, RowsView(from), RowsView(to), {}};
  };
  tensors[0] = tensor(op.q, op.q_weight, rotation.q, rotation.q_out);
  tensors[1] = tensor(op.k, op.k_weight, rotation.k, rotation.k_out);
  tensors[2] = tensor(op.v, op.v_weight, rotation.v, rotation.v_out);
}

}  // namespace polykern::rope
