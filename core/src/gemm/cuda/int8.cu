// CUTLASS's sm_80 main loop for int8, with our epilogue. A block takes a tile of 128 x 128, and
// each of its four warps a quarter.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/threadblock/default_mma.h>

#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/staging.cuh"
#include "gemm/gpu/tile_order.cuh"

namespace polykern::gemm {
namespace {

using namespace gpu;
using cutlass::gemm::GemmShape;

constexpr int kSide = 128, kHalf = kSide / 2, kTiles = kHalf / kTile, kTileK = 64, kThreads = 128;

using Loop = cutlass::gemm::threadblock::DefaultMma<
    int8_t, cutlass::layout::RowMajor, 16, int8_t, cutlass::layout::ColumnMajor, 16, int32_t,
    cutlass::layout::RowMajor, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    GemmShape<kSide, kSide, kTileK>, GemmShape<kHalf, kHalf, kTileK>, GemmShape<16, 8, 32>, 4,
    cutlass::arch::OpMultiplyAddSaturate>::ThreadblockMma;

struct Work {
  Loop::IteratorA::Params left_layout;
  Loop::IteratorB::Params right_layout;
  int8_t *left, *right;
  int size_k;
  Epilogue epilogue;
  TileOrder order;
};

__global__ void __launch_bounds__(kThreads, 2)
    multiply_squares(const POLYKERN_GRID_CONSTANT Work work) {
  __shared__ __align__(16) float2 affine[kSide];
  const Epilogue& last = work.epilogue;
  const TileOrder::Place place = work.order.place(blockIdx.x);
  const int top = place.row * kSide, first = place.column * kSide, warp = shuffle(tile_team(), 0),
            thread = threadIdx.x;
  affine[thread] = scale_and_bias(last, first + thread);

  Loop::FragmentC accumulators;
  accumulators.clear();
  Loop(*dynamic_shared<Loop::SharedStorage>(), thread, warp, tile_lane())(
      ceil_div(work.size_k, kTileK), accumulators,
      {work.left_layout, work.left, {int(last.out.count), work.size_k}, thread, {top, 0}},
      {work.right_layout, work.right, {work.size_k, int(last.out.size)}, thread, {0, first}},
      accumulators);
  __syncthreads();

  const int column = warp / 2 * kHalf;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const int row = top + warp % 2 * kHalf + i * kTile;
    Accumulator acc[kTiles];
    // CUTLASS keeps blocks of 16 x 8, column by column.
#pragma unroll
    for (int j = 0; j < 8 * kTiles; ++j)
      acc[j / 8].x[j % 8] = __int_as_float(accumulators[(j / 4 * kTiles + i) * 4 + j % 4]);
    finish_int32_tiles(
        last, row, first + column,
        {row_scale_of(last, row + tile_row(0)), row_scale_of(last, row + tile_row(2))},
        affine + column, acc);
  }
}

}  // namespace

void multiply_int8_ampere(const Gemm& pass, const Context& context, Workspace& workspace) {
  const RowsView left = stage(pass.left, false, true, context, workspace);
  const RowsView right = stage(pass.right, false, true, context, workspace);
  if (workspace.counting()) return;
  const Work work{{cutlass::layout::RowMajor(left.pitch())},
                  {cutlass::layout::ColumnMajor(right.pitch())},
                  left.at<int8_t>(0),
                  right.at<int8_t>(0),
                  padded_size(left),
                  pass.epilogue,
                  {left.count, kSide, right.count, kSide}};
  launch(context, multiply_squares, {work.order.count(), kThreads, sizeof(Loop::SharedStorage)},
         work);
}

}  // namespace polykern::gemm
