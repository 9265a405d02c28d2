#include "calls.h"

static const Calls calls([] {
  const TensorView x = zeros({3, 8}, DType::bfloat16), weight = zeros({8});
  const auto rms = result_of(RmsNorm{{x, weight, zeros({3, 8})}});
  EXPECT(rms.y.dtype == DType::bfloat16 && rms.total.dtype == DType::float32);
  auto rms_backward = backward_of(rms);
  rms_backward.grad_y = x;
  EXPECT(result_of(rms_backward).grad_residual.dtype == DType::float32);

  auto layer_backward = backward_of(result_of(LayerNorm{{x, weight}, {weight}}));
  layer_backward.grad_y = x;
  EXPECT(has_shape(result_of(layer_backward).grad_bias, {8}));
});
