// The small jobs around the GPU kernels.
#pragma once

#include "gpu/tile/rows.cuh"
#include "ops/attention/kernels.h"

namespace polykern::attention {

/// Appends any new keys and values, and zeroes the results that belong to no sequence.
void prepare_forward(const Forward& pass, const Context& context);

/// Reports bad bounds, lengths and pages, for kernels that have no thread to spare for that.
void check_rows(const Forward& pass, const Context& context);

/// Zeroes the steps of a [rows, length, heads, size] tensor that belong to no sequence. Like
/// `prepare_forward`, it reports bad offsets.
void zero_padding(const Inputs& in, const Sequences& sequences, const Strided<4>& tensor,
                  int64_t heads, int size, const Context& context);

/// Whether TMA can take the tensor.
inline bool can_be_mapped(const Strided<4>& tokens, int size) {
  for (int axis = 0; axis < 3; ++axis) {
    if (tokens.strides[axis] < 0 || tokens.strides[axis] >= int64_t{1} << 30 << 8) return false;
  }
  return tokens && gpu::RowLayout(tokens, size).aligned;
}

}  // namespace polykern::attention
