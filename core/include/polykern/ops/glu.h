#pragma once

#include "polykern/activation.h"
#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

struct GluInputs {
  Input gate;        ///< [...,F]. Without `up` it is [...,2F], and its second half stands for that.
  OptionalInput up;  ///< Like gate.
  int64_t activation = int64_t(Activation::silu);
};

/// A gated linear unit: activation(gate) * up.
struct Glu : GluInputs {
  using Backward = struct GluBackward;

  Output out;  ///< [...,F].

  POLYKERN_OPERATOR("glu", gate, up, activation, out)
};

struct GluBackward : GluInputs {
  Input grad_out;
  Output grad_gate;
  OptionalOutput grad_up;
  /// The forward pass's result again, for a caller that has not kept it.
  OptionalOutput recomputed;

  POLYKERN_OPERATOR("glu_backward", gate, up, activation, grad_out, grad_gate, grad_up, recomputed)
};

}  // namespace POLYKERN_PUBLIC polykern
