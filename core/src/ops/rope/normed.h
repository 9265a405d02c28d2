// rope with an RMS norm of each head. Where no kernel fuses the two, they run in turn.
#pragma once

#include "ops/norm/kernels.h"
#include "ops/rope/kernels.h"
#include "runtime/faults.h"

namespace polykern::rope {

struct Normed {
  /// From the inputs to the outputs, or transposed from the outputs' gradients to the inputs'.
  Rope rotation;
  struct Tensor {
    norm::Inputs inputs;
    RowsView from, to;  ///< The rotation's. They have no columns if the tensor is left out.
    Strided<1> grad_weight;
  };
  Tensor tensors[3];
  Faults faults = {};

  explicit Normed(const NormRope& op);
  explicit Normed(const NormRopeBackward& op);

 private:
  void fill(const NormRopeInputs& op);
};

/// `normalise` takes a `norm::Forward` or a `norm::Backward`.
template <class Rotate, class Normalise>
void run_in_turn(const Normed& pass, const Rotate& rotate, const Normalise& normalise) {
  if (pass.rotation.transposed) rotate(pass.rotation);
  for (const auto& [inputs, from, to, grad_weight] : pass.tensors) {
    if (to.size == 0) continue;
    pass.rotation.transposed ? normalise(norm::Backward(inputs, to, to, grad_weight))
                             : normalise(norm::Forward(inputs, to));
  }
  if (pass.rotation.transposed) return;
  Rope in_place = pass.rotation;
  in_place.q = in_place.q_out, in_place.k = in_place.k_out, in_place.v = in_place.v_out;
  rotate(in_place);
}

template <Isa isa>
void run_normed_cpu(const Normed& pass, const Context& context, Workspace& workspace) {
  run_in_turn(
      pass, [&](const Rope& op) { run_cpu<isa>(op, context, workspace); },
      [&](const auto& one) { norm::run_cpu<isa>(one, context, workspace); });
}

void run_normed_gpu(const Normed& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::rope
