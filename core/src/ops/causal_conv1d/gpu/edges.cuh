// The small jobs around the sliding-window kernels.
#pragma once

#include "ops/causal_conv1d/kernels.h"

namespace polykern::causal_conv1d {

/// The tensor with its channels innermost. If they are not, it is copied to the workspace.
Strided<3> channels_last(const Inputs& in, const Strided<3>& tensor, const Context& context,
                         Workspace& workspace);

/// Does the work of states.h, and reports bad indices.
void finish_sequences(const Forward& pass, const Context& context);
void finish_sequences(const Backward& pass, const Context& context);

}  // namespace polykern::causal_conv1d
