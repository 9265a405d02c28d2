// The portable product of floats. A block takes a square of the result and each of its four teams a
// quarter, while the next terms arrive in shared memory.
#include "gpu/tile_products.cuh"
#include "ops/linear/epilogue.cuh"
#include "ops/linear/staging.cuh"
#include "ops/linear/tile_order.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kTerms = 32, kStages = kTightShared ? 3 : 4;
template <class T>
constexpr int kSide = 256 / sizeof(T);

struct Work {
  RowsView left, right, out;
  TileOrder order;
};

template <class T, bool RightDown>
struct Stage {
  Padded<T, kSide<T>, kTerms> left;
  Padded<T, RightDown ? kTerms : kSide<T>, RightDown ? kSide<T> : kTerms> right;
};

template <class T, class Sum, bool RightDown>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_squares(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kHalf = kSide<T> / 2, kTiles = kHalf / kTile;
  auto* stages = dynamic_shared<Stage<T, RightDown>>();
  const TileOrder::Place place = work.order.place(blockIdx.x);
  const int top = place.row * kSide<T>, left = place.column * kSide<T>, terms = work.left.size;

  const auto start = [&](int term) {
    const auto start_side = [](auto& to, const RowsView& from, int row, int column) {
      start_rows<kThreads>(to, 0, from.count - row, RowLayout::whole_pieces(from.size - column),
                           static_cast<const T*>(from.elements.data) + row * from.pitch() + column,
                           from.pitch());
    };
    if (term < terms) {
      auto& stage = stages[term / kTerms % kStages];
      start_side(stage.left, work.left, top, term);
      start_side(stage.right, work.right, RightDown ? term : left, RightDown ? left : term);
    }
    group_copies();
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) start(i * kTerms);

  const int row = tile_team() % 2 * kHalf, column = tile_team() / 2 * kHalf;
  Tile<Sum> sums[kTiles][kTiles] = {};
  for (int term = 0; term < terms; term += kTerms) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start(term + (kStages - 1) * kTerms);
    auto& stage = stages[term / kTerms % kStages];
    add_matrix_product<Read::plain, RightDown ? Read::plain : Read::transposed, kTerms>(
        sums, stage.left, stage.right, row, column);
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    Sums results[kTiles];
#pragma unroll
    for (int j = 0; j < kTiles; ++j) results[j] = sums[i][j].sums();
    write_tiles<T>(work.out, top + row + i * kTile, left + column, results);
  }
}

template <class T, class Sum, bool RightDown>
void run(const RowsView& left, const RowsView& right, const RowsView& out, const Context& context) {
  const Work work{left, right, out, {out.count, kSide<T>, out.size, kSide<T>}};
  launch(context, multiply_squares<T, Sum, RightDown>,
         {work.order.count(), kThreads, kStages * sizeof(Stage<T, RightDown>)}, work);
}

}  // namespace

void multiply_floats_portable(const Product& pass, const Context& context, Workspace& workspace) {
  const bool down = pass.right.natural().terms_down;
  const RowsView left = stage(pass.left, false, true, context, workspace);
  const RowsView right = stage(pass.right, down, true, context, workspace);
  if (workspace.counting()) return;
  const auto run_as = [&]<class T, class Sum>(T, Sum) {
    (down ? run<T, Sum, true> : run<T, Sum, false>)(left, right, pass.epilogue.out, context);
  };
  if (pass.float16_sums) return run_as(Float16{}, Float16{});
  with_float_type(left.dtype(), [&](auto element) { run_as(element, float{}); });
}

}  // namespace polykern::linear
