// A task sums a slab of columns in float64.
#include "math/column_sums.h"
#include "cpu/rows.h"

namespace polykern::math {

using namespace cpu;

template <Isa>
void sum_columns_cpu(const ColumnSums& pass, const Context& context) {
  constexpr int kSlab = 256;
  if (!pass.needed.holds()) return;
  const RowsView& rows = pass.rows;
  with_real_type(rows.dtype(), [&]<class R>(R) {
    parallel_for(context, threads_for(context, rows.count * rows.size), ceil_div(rows.size, kSlab),
                 [&](int64_t task) {
                   const int count = lesser<int64_t>(kSlab, rows.size - task * kSlab);
                   R values[kSlab];
                   double sums[kSlab] = {};
                   for (int i = 0; i < count && pass.add; ++i)
                     sums[i] = load_one(pass.sums, pass.sums.offset(task * kSlab + i));
                   for (int64_t row = 0; row < rows.count; ++row) {
                     read_row(rows.elements, rows.offset(row, task * kSlab), count, values);
                     for (int i = 0; i < count; ++i) sums[i] += values[i];
                   }
                   for (int i = 0; i < count; ++i)
                     store_one(pass.sums, pass.sums.offset(task * kSlab + i), sums[i]);
                 });
  });
}

template void sum_columns_cpu<kIsa>(const ColumnSums&, const Context&);

}  // namespace polykern::math
