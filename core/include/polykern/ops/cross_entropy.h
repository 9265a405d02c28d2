#pragma once

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

enum class Reduction : int64_t { mean, sum, none };

/// A token's logits are scaled and then capped. With z the result and e the smoothing, its loss is
/// logsumexp(z) - (1 - e) z[label] - e mean(z) + z_loss logsumexp(z)^2.
struct LossInputs {
  Input labels;  ///< One class, or ignore_index, for each token.
  int64_t ignore_index = -100;
  int64_t reduction = 0;  ///< A `Reduction`. The mean of no tokens is 0.
  double label_smoothing = 0;
  double softcap = 0;  ///< Unless it is 0, z is softcap * tanh(z / softcap).
  double logit_scale = 1;
  double z_loss = 0;
};

#define POLYKERN_LOSS_OPERATOR(name, ...)                                                         \
  POLYKERN_OPERATOR(name, __VA_ARGS__, labels, ignore_index, reduction, label_smoothing, softcap, \
                    logit_scale, z_loss)

struct CrossEntropyInputs : LossInputs {
  Input logits;  ///< [...,V].
};

/// Losses are float32, or float64 beside float64.
struct CrossEntropy : CrossEntropyInputs {
  using Backward = struct CrossEntropyBackward;

  Output loss;  ///< A scalar, or one for each token without a reduction.

  POLYKERN_LOSS_OPERATOR("cross_entropy", logits, loss)
};

struct CrossEntropyBackward : CrossEntropyInputs {
  Input grad_loss;
  Output grad_logits;

  POLYKERN_LOSS_OPERATOR("cross_entropy_backward", logits, grad_loss, grad_logits)
};

struct LinearLossInputs : LossInputs {
  Input x, weight;     ///< [...,D] and [V,D], in one dtype.
  OptionalInput bias;  ///< [V].
  bool x_needs_grad = true, weight_needs_grad = true;
};

/// `CrossEntropy` of x times the transposed weight, plus the bias. It holds a few thousand tokens'
/// logits at a time.
struct LinearCrossEntropy : LinearLossInputs {
  using Backward = struct LinearCrossEntropyBackward;

  /// With a reduction, also work the gradients out, which saves the backward pass one GEMM of
  /// three.
  bool for_backward = false;
  Output loss;
  /// Those gradients, in the loss's dtype and in a form that only the backward pass reads.
  OptionalOutput early_x, early_weight, early_bias;

  POLYKERN_LOSS_OPERATOR("linear_cross_entropy", x, weight, bias, x_needs_grad, weight_needs_grad,
                         for_backward, loss, early_x, early_weight, early_bias)
};

struct LinearCrossEntropyBackward : LinearLossInputs {
  OptionalInput early_x, early_weight, early_bias;  ///< It works out any that it needs and lacks.
  Input grad_loss;
  OptionalOutput grad_x, grad_weight, grad_bias;

  POLYKERN_LOSS_OPERATOR("linear_cross_entropy_backward", x, weight, bias, x_needs_grad,
                         weight_needs_grad, early_x, early_weight, early_bias, grad_loss, grad_x,
                         grad_weight, grad_bias)
};

#undef POLYKERN_LOSS_OPERATOR

}  // namespace POLYKERN_PUBLIC polykern
