#include <cmath>

#include "calls.h"

static const Calls calls([] {
  const TensorView x = zeros({2, 3, 8}), labels = zeros({2, 3}, DType::int64);
  const auto plain = result_of(CrossEntropy{{{labels}, x}});
  EXPECT(has_shape(plain.loss, {}));
  EXPECT(std::abs(*static_cast<float*>(plain.loss.data) - std::log(8.0)) < 1e-6);
  result_of(CrossEntropyBackward{plain, plain.loss});

  const auto fused = result_of(LinearCrossEntropy{{{labels}, x, zeros({5, 8})}, true});
  EXPECT(has_shape(fused.early_weight, {5, 8}) && !fused.early_bias);
  auto backward = backward_of(fused);
  backward.grad_loss = fused.loss;
  EXPECT(has_shape(result_of(backward).grad_x, {2, 3, 8}));
});
