#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/column_sums.h"

namespace polykern::math {
namespace {

using namespace gpu;

constexpr int kSumColumns = 32, kSumRows = 32;

/// A block takes a few columns, and its threads every 32nd row of one. `Plain` rows are even,
/// contiguous and float32, as other kernels' partial sums are.
template <bool Plain>
__global__ void __launch_bounds__(kSumColumns* kSumRows)
    sum_columns(const POLYKERN_GRID_CONSTANT ColumnSums pass) {
  __shared__ float parts[kSumRows][kSumColumns];
  wait_for_last_kernel();
  if (!pass.needed.holds()) return;
  const RowsView& rows = pass.rows;
  const int64_t column = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.y; row < (column < rows.size ? rows.count : 0); row += kSumRows)
    sum += Plain ? static_cast<const float*>(rows.elements.data)[row * rows.pitch() + column]
                 : AnyFloat(rows.elements, rows.offset(row, column)).value(rows.dtype());
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= rows.size) return;
#pragma unroll
  for (int i = 1; i < kSumRows; ++i) sum += parts[i][threadIdx.x];
  if (pass.add) sum += load_any(pass.sums, pass.sums.offset(column));
  store_any(pass.sums, pass.sums.offset(column), sum);
}

}  // namespace

void sum_columns_gpu(const ColumnSums& pass, const Context& context) {
  const RowsView& rows = pass.rows;
  const bool plain = rows.even() && rows.stride() == 1 && rows.dtype() == DType::float32;
  launch_dependent(context, plain ? sum_columns<true> : sum_columns<false>,
                   {ceil_div(pass.rows.size, kSumColumns), dim3(kSumColumns, kSumRows)}, pass);
}

}  // namespace polykern::math
