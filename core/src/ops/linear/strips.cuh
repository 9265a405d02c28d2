#pragma once

#include "ops/linear/kernels.h"

namespace polykern::linear {

/// What the portable kernels for quantised weights take. Both sides are `stage`d, with whole
/// pieces.
struct StagedProduct {
  /// int8, or 16-bit floats. If x has several rows for each of the result's, their results add up.
  RowsView x, weight, scale;
  Epilogue epilogue;
  int group_shift;  ///< From a unit's number to its group's.
};

bool suits_strips(const StagedProduct& product);
void multiply_in_strips(const StagedProduct& product, const Context& context);

}  // namespace polykern::linear
