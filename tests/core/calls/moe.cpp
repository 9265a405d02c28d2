#include "calls.h"

static const Calls calls([] {
  const TensorView x = zeros({6, 8}), gates = zeros({6, 4});
  const auto sent = result_of(MoeDispatch{.x = x, .gates = gates, .k = 2, .capacity = 5});
  EXPECT(has_shape(sent.y, {20, 8}));
  result_of(MoeDispatchBackward{gates, sent.weights, sent.rows, sent.experts, sent.y});
  EXPECT(has_shape(result_of(MoePermute{x, sent.experts, 4}).y, {12, 8}));
  const auto summed = result_of(MoeCombine{{sent.y, sent.weights, sent.rows}});
  EXPECT(result_of(MoeCombineBackward{summed, x}).grad_weights);
});
