#include "calls.h"

static const Calls calls([] {
  const auto convolved = result_of(CausalConv1d{{{zeros({2, 9, 5}), zeros({5, 4})}}});
  EXPECT(has_shape(convolved.final_state, {2, 3, 5}));
  EXPECT(has_shape(result_of(CausalConv1dBackward{convolved, convolved.y}).grad_weight, {5, 4}));
  EXPECT(has_shape(result_of(CausalConv1dDecode{convolved, convolved.final_state}).y, {2, 9, 5}));
});
