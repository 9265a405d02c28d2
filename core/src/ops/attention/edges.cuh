// The small jobs around the GPU kernels.
#pragma once

#include "ops/attention/kernels.h"

namespace polykern::attention {

/// Appends any new keys and values, and zeroes the results that belong to no sequence.
void prepare_forward(const Forward& pass, const Context& context);

/// Zeroes the steps of a [rows, length, heads, size] tensor that belong to no sequence.
void zero_padding(const Sequences& sequences, const Strided<4>& tensor, int64_t heads, int size,
                  const Context& context);

}  // namespace polykern::attention
