#include "calls.h"

static const Calls calls([] {
  const auto gated = result_of(Glu{{zeros({3, 10})}});
  EXPECT(has_shape(gated.out, {3, 5}));
  EXPECT(has_shape(result_of(GluBackward{gated, gated.out}).grad_gate, {3, 10}));
});
