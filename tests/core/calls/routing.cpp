#include "calls.h"

static const Calls calls([] {
  const auto routed = result_of(MoeRoute{{zeros({6, 8})}, {}, 3});
  EXPECT(has_shape(routed.experts, {6, 3}));
  const auto grads = result_of(MoeRouteBackward{routed, routed.experts, routed.weights});
  EXPECT(has_shape(grads.grad_logits, {6, 8}));
});
