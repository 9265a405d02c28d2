#pragma once

#include "ops/cross_entropy/kernels.h"

namespace polykern::cross_entropy {

void softmax_gpu(const Softmax& pass, const Context& context);

}  // namespace polykern::cross_entropy
