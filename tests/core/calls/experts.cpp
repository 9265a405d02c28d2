#include "calls.h"

static const Calls calls([] {
  const TensorView x = zeros({6, 8}), gate_up = zeros({4, 10, 8}), down = zeros({4, 8, 5});
  const auto grouped = result_of(GroupedMatmul{{x, gate_up, zeros({5}, DType::int32)}});
  EXPECT(has_shape(grouped.y, {6, 10}));
  EXPECT(has_shape(result_of(GroupedMatmulBackward{grouped, grouped.y}).grad_weights, {4, 10, 8}));

  const TensorView experts = zeros({6, 2}, DType::int32), weights = zeros({6, 2});
  const auto layer = result_of(MoeExperts{{x, experts, weights, gate_up, down, zeros({4, 10})}});
  EXPECT(has_shape(layer.preactivation, {6, 2, 10}));
  auto backward = backward_of(layer);
  backward.grad_out = x;
  backward.down_needs_grad = false;
  const auto grads = result_of(backward);
  EXPECT(grads.grad_gate_up && grads.grad_gate_up_bias && !grads.grad_down);
});
