// The forms that Hopper's kernels are built in. Heads have up to `Size` channels. With `Plain`, the
// call `has_plain_scores`, and one other form serves all the options.
#pragma once

#include "gpu/arch/sm90/panels.cuh"
#include "ops/attention/kernels.h"

namespace polykern::attention {

/// Each consumer warpgroup has half of a job's rows.
constexpr int kJobRows = gpu::hopper::kConsumerWarpgroups * gpu::hopper::kWarpgroupRows;
constexpr int kConsumerThreads = gpu::hopper::kConsumerWarpgroups * gpu::hopper::kWarpgroupThreads;

/// Heads of 192 are those of multi-head latent attention.
template <int Size>
constexpr int kValueSize = Size == 192 ? 128 : Size;

template <class T, int Size, bool Plain>
void forward_on_hopper(const Forward& pass, const Context& context, Workspace& workspace);
/// Up to heads of 128.
template <class T, int Size, bool Plain>
void backward_on_hopper(const Backward& pass, const Context& context, Workspace& workspace);
template <class T, int Size, bool Plain>
void wide_backward_on_hopper(const Backward& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::attention
