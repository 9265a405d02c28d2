// Sums of a matrix's columns, in float64 and in a fixed order, for parameters' gradients.
#pragma once

#include "polykern/context.h"
#include "runtime/isa.h"
#include "runtime/rows_view.h"

namespace polykern::math {

struct ColumnSums {
  RowsView rows;
  Strided<1> sums;
  bool add = false;  ///< To what `sums` holds.
  Condition needed = {};
};

template <Isa>
void sum_columns_cpu(const ColumnSums& pass, const Context& context);
void sum_columns_gpu(const ColumnSums& pass, const Context& context);

}  // namespace polykern::math
