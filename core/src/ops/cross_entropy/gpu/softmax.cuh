#pragma once

#include "ops/cross_entropy/kernels.h"

namespace polykern::cross_entropy {

void softmax_gpu(const Softmax& pass, const Context& context);
/// For logits with centers, a positive scale, and no bias, cap or smoothing.
void softmax_centered(const Softmax& pass, const Context& context);

const PivotSteps& pivot_steps();

}  // namespace polykern::cross_entropy
