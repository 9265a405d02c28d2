#pragma once

#include "ops/linear/kernels.h"

namespace polykern::linear {

/// What the portable kernels for quantised weights take. Both operands are `stage`d, with whole
/// pieces.
struct StagedGemm {
  /// int8, or 16-bit floats. If x has several rows for each of the result's, their results add up.
  RowsView x, weight, scale;
  Epilogue epilogue;
  int group_shift;  ///< From a subgroup's number to its group's.
};

bool suits_strips(const StagedGemm& work);
void multiply_in_strips(const StagedGemm& work, const Context& context);

}  // namespace polykern::linear
