#include "runtime/outputs.h"

#include "polykern/ops/rope.h"

namespace polykern {

template <>
void describe_outputs(Rope& op) {
  const Outputs outputs(op.q);
  outputs.like(op.q_out, op.q);
  outputs.like(op.k_out, op.k);
  outputs.like(op.v_out, op.v);
}

}  // namespace polykern
