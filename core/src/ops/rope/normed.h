// rope with an RMS norm of each head. It runs on the norms' kernels.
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

template <Isa isa>
void run_normed_cpu(const Normed& pass, const Context& context, Workspace& workspace) {
  if (pass.rotation.transposed) run_cpu<isa>(pass.rotation, context, workspace);
  for (const auto& [inputs, from, to, grad_weight] : pass.tensors) {
    if (to.size == 0) continue;
    if (pass.rotation.transposed) {
      norm::run_cpu<isa>(norm::Backward(inputs, to, to, grad_weight), context, workspace);
    } else {
      norm::run_cpu<isa>(norm::Forward(inputs, to), context, workspace);
    }
  }
  if (pass.rotation.transposed) return;
  Rope in_place = pass.rotation;
  in_place.q = in_place.q_out, in_place.k = in_place.k_out, in_place.v = in_place.v_out;
  run_cpu<isa>(in_place, context, workspace);
}

void run_normed_gpu(const Normed& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::rope
