#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/column_sums.h"

namespace polykern::math {
namespace {

using namespace gpu;

constexpr int kSumColumns = 32, kSumRows = 32;

/// A block takes a few columns, and its threads every 32nd row of one.
__global__ void __launch_bounds__(kSumColumns* kSumRows)
    sum_columns(const POLYKERN_GRID_CONSTANT ColumnSums pass) {
  __shared__ float parts[kSumRows][kSumColumns];
  if (!pass.needed.holds()) return;
  const RowsView& rows = pass.rows;
  const int64_t column = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.y; row < (column < rows.size ? rows.count : 0); row += kSumRows)
    sum += AnyFloat(rows.elements, rows.offset(row, column)).value(rows.dtype());
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= rows.size) return;
  for (int i = 1; i < kSumRows; ++i) sum += parts[i][threadIdx.x];
  if (pass.add) sum += load_any(pass.sums, pass.sums.offset(column));
  store_any(pass.sums, pass.sums.offset(column), sum);
}

}  // namespace

void sum_columns_gpu(const ColumnSums& pass, const Context& context) {
  launch(context, sum_columns, {ceil_div(pass.rows.size, kSumColumns), dim3(kSumColumns, kSumRows)},
         pass);
}

}  // namespace polykern::math
