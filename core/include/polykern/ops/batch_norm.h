#pragma once

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Takes each channel's moments, and normalises by them.
///
/// Moments are a float64 [3,C]: count, mean and biased variance. The two halves also run apart, so
/// that moments can be merged between them: leave `y` out for the first, and pass `given_moments`
/// for the second.
struct BatchNorm {
  using Backward = struct BatchNormBackward;

  Input x;                                  ///< 2 to 5 dimensions.
  OptionalInput weight, bias;               ///< [C].
  OptionalInput running_mean, running_var;  ///< [C]. Evaluation normalises by these.
  OptionalInput given_moments;              ///< Train with these, not with x's.
  bool training = true;
  double momentum = 0.1;  ///< The share of the new moments.
  double eps = 1e-5;
  int64_t channel_axis = 1;
  bool unbiased = true;  ///< running_var follows the unbiased variance.

  OptionalOutput y;  ///< Like x, in any layout.
  Output moments;    ///< Those that were used.
  /// The running statistics after a step of training. Each may be its own input.
  OptionalOutput next_mean, next_var;

  POLYKERN_OPERATOR("batch_norm", x, weight, bias, running_mean, running_var, given_moments,
                    training, momentum, eps, channel_axis, unbiased, y, moments, next_mean,
                    next_var)
};

/// Takes each channel's sums, and works out the gradients from them.
///
/// Sums are a float64 [2,C]: of grad_y, and of grad_y * (x - mean). As in the forward pass, leave
/// `grad_x` out for the first half alone, and pass `given_sums` for the second.
struct BatchNormBackward {
  Input x;
  OptionalInput weight, bias;
  Input moments, grad_y;
  OptionalInput given_sums;
  double eps = 1e-5;
  int64_t channel_axis = 1;
  bool training = true;  ///< Whether the moments depend on x.

  OptionalOutput grad_x, grad_weight, grad_bias, sums;

  POLYKERN_OPERATOR("batch_norm_backward", x, weight, bias, moments, grad_y, given_sums, eps,
                    channel_axis, training, grad_x, grad_weight, grad_bias, sums)
};

}  // namespace POLYKERN_PUBLIC polykern
