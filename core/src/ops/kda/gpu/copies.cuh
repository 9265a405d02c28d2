// Plain moves of whole tensors around the GPU kernels.
#pragma once

#include "ops/kda/kernels.h"

namespace polykern::kda {

struct TokenTensor {
  Strided<4> tensor;
  int heads, size;
};

/// Zeroes up to five tensors at the steps that are padding.
void zero_padding(const Context& context, const Inputs& in,
                  std::initializer_list<TokenTensor> tensors);

/// Returns a contiguous copy in the workspace.
Strided<4> copy_tokens(const Context& context, const Inputs& in, const TokenTensor& from,
                       Workspace& workspace);

}  // namespace polykern::kda
