#include "calls.h"

static const Calls calls([] {
  const TensorView q = zeros({2, 3, 4, 8});
  const auto rope = result_of(Rope{.q = q, .k = zeros({2, 3, 1, 8})});
  EXPECT(has_shape(rope.k_out, {2, 3, 1, 8}) && !rope.v_out);
});
