// A GEMM whose K is an expert's rows. A block takes a square of one expert's gradient, and each of
// its four teams a quarter. It gathers the rows as it loads them, and adds them in order.
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/gemm.cuh"
#include "gpu/tile/rows.cuh"
#include "ops/experts/kernels.h"

namespace polykern::experts {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kDepth = 32, kStages = kTightShared ? 3 : 4;
template <class T>
constexpr int kSide = 256 / sizeof(T);

struct Work : StackGradient {
  RowLayout left_layout, right_layout, out_layout;
  int down, across;
};

template <class T>
struct Stage {
  Padded<T, kDepth, kSide<T>> left, right;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_transposed(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kHalf = kSide<T> / 2, kTiles = kHalf / kTile;
  auto* stages = dynamic_shared<Stage<T>>();
  const int expert = blockIdx.x / work.across / work.down;
  const int top = blockIdx.x / work.across % work.down * kSide<T>;
  const int left = blockIdx.x % work.across * kSide<T>;
  const int begin = work.groups.offsets[expert], end = work.groups.offsets[expert + 1];
  const int steps = ceil_div(end - begin, kDepth);

  const auto start = [&](int step) {
    const int first = begin + step * kDepth;
    const auto start_side = [&](auto& to, const Rows& from, RowLayout layout, int column) {
      const T* corner = from.elements.at<T>(0, column);
      layout.size -= column;
      start_rows<kThreads>(to, 0, end - first, layout, [&](int row) {
        return corner + from.offset(lesser(first + row, end - 1));
      });
    };
    if (step < steps) {
      start_side(stages[step % kStages].left, work.left, work.left_layout, top);
      start_side(stages[step % kStages].right, work.right, work.right_layout, left);
    }
    group_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) start(step);

  const int row = tile_team() % 2 * kHalf, column = tile_team() / 2 * kHalf;
  Accumulator acc[kTiles][kTiles] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1);
    auto& stage = stages[step % kStages];
    add_matrix_product<Read::transposed, Read::plain, kDepth>(acc, stage.left, stage.right, row,
                                                              column);
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const auto row_of = [&](int element) {
      const int own = top + row + i * kTile + tile_row(element);
      return own < work.left.size ? work.out.at<T>(expert, own, 0) : nullptr;
    };
    T* const rows[] = {row_of(0), row_of(2)};
    write_rows(rows, left + column, work.out_layout, acc[i]);
  }
}

}  // namespace

void find_stack_gradient_portable(const StackGradient& pass, const Context& context,
                                  Workspace& workspace) {
  if (workspace.counting()) return;
  const Rows &left = pass.left, &right = pass.right;
  with_float_type(pass.out.dtype, [&]<class T>(T) {
    const Work work{pass,
                    {left.elements, left.size},
                    {right.elements, right.size},
                    {pass.out, right.size},
                    int(ceil_div(left.size, kSide<T>)),
                    int(ceil_div(right.size, kSide<T>))};
    const int64_t blocks = int64_t{pass.groups.count} * work.down * work.across;
    launch(context, multiply_transposed<T>, {blocks, kThreads, kStages * sizeof(Stage<T>)}, work);
  });
}

}  // namespace polykern::experts
