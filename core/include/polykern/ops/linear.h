#pragma once

#include "polykern/activation.h"
#include "polykern/ops/quantize.h"

namespace POLYKERN_PUBLIC polykern {

/// The largest K at which int32 can hold a sum of -128 x -128.
inline constexpr int64_t kMostInt8Terms = INT32_MAX / (128 * 128);

struct Int8Matmul {
  Input a, b;  ///< [...,K] and [K,N].
  Output out;  ///< [...,N], in int32.

  POLYKERN_OPERATOR("int8_matmul", a, b, out)
};

/// Quantises x as `Quantize` does, multiplies in integers, scales, adds the bias and activates.
struct A8w8Linear {
  Input x;                ///< [...,K]. It may be an int8 [M,K] already, beside `x_scale`.
  Input qweight, scale;   ///< int8 [N,K], and [N] in float32.
  OptionalInput bias;     ///< [N].
  OptionalInput x_scale;  ///< One number, or one for each row.
  std::optional<double> fixed_x_scale;
  int64_t activation = 0;  ///< An `Activation`.
  Output out;              ///< [...,N].

  POLYKERN_OPERATOR("a8w8_linear", x, qweight, scale, bias, x_scale, fixed_x_scale, activation, out)
};

struct WeightOnlyLinear : QuantizedWeight {
  using Backward = struct WeightOnlyLinearBackward;

  Input x;
  OptionalInput bias;
  Output out;

  POLYKERN_OPERATOR("weight_only_linear", x, qweight, scale, bias, out)
};

struct WeightOnlyLinearBackward : QuantizedWeight {
  Input grad_out;
  OptionalInput bias;
  Output grad_x;
  OptionalOutput grad_bias;

  WeightOnlyLinearBackward() = default;
  WeightOnlyLinearBackward(const WeightOnlyLinear& forward, const TensorView& grad_out = {})
      : WeightOnlyLinearBackward(forward, grad_out, forward.bias) {}
  WeightOnlyLinearBackward(const QuantizedWeight& weight, const TensorView& grad_out,
                           const TensorView& bias = {})
      : QuantizedWeight(weight), grad_out(grad_out), bias(bias) {}

  POLYKERN_OPERATOR("weight_only_linear_backward", grad_out, qweight, scale, bias, grad_x,
                    grad_bias)
};

struct Matmul {
  using Backward = struct MatmulBackward;

  Input a, b;  ///< [...,K] and [K,N].
  bool float16_sums = false;
  Output out;

  POLYKERN_OPERATOR("matmul", a, b, float16_sums, out)
};

struct MatmulBackward {
  Input a, b, grad_out;
  Output grad_a, grad_b;

  POLYKERN_OPERATOR("matmul_backward", a, b, grad_out, grad_a, grad_b)
};

}  // namespace POLYKERN_PUBLIC polykern
