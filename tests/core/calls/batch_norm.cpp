#include "calls.h"

static const Calls calls([] {
  TensorView x = zeros({2, 5, 3});
  std::swap(x.shape[1], x.shape[2]), std::swap(x.strides[1], x.strides[2]);
  const TensorView ones = zeros({3});
  const auto norm = result_of(BatchNorm{x, ones, ones, zeros({3}), zeros({3})});
  EXPECT(norm.y.strides[1] == 1 && norm.next_mean);
  result_of(BatchNormBackward{x, ones, ones, norm.moments, norm.y});
});
