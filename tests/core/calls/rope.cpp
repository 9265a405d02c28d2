#include "calls.h"

static const Calls calls([] {
  const TensorView q = zeros({2, 3, 4, 8});
  const auto rope = result_of(Rope{.q = q, .k = zeros({2, 3, 1, 8})});
  EXPECT(has_shape(rope.k_out, {2, 3, 1, 8}) && !rope.v_out);
  const auto normed = result_of(NormRope{{.q = q, .q_weight = zeros({8})}});
  EXPECT(has_shape(result_of(NormRopeBackward{normed, normed.q_out}).grad_q_weight, {8}));
});
