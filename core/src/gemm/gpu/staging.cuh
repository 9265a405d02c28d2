#pragma once

#include "gemm/gemm.h"
#include "gpu/runtime/launch.cuh"

namespace polykern::gemm {

/// The operand's rows, in the way round that is asked for, even, contiguous and aligned to 16
/// bytes. If they are not so already, they are copied to the workspace, with zeros up to that
/// alignment. `whole` asks for those zeros even if nothing else is amiss.
RowsView stage(const Operand& side, bool mn_major, bool whole, const Context& context,
               Workspace& workspace);

/// A row's elements, up to the next multiple of 16 bytes.
POLYKERN_INLINE int padded_size(const RowsView& rows) {
  return ceil_div(rows.size * size_of(rows.dtype()), 16) * 16 / size_of(rows.dtype());
}

}  // namespace polykern::gemm
