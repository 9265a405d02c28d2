// The portable GEMM of floats. A block takes a square of the result and each of its four teams a
// quarter, while the next tiles along K arrive in shared memory. If the squares are few, blocks
// also split K, and a second kernel adds their parts in order.
#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/split_k.cuh"
#include "gemm/gpu/staging.cuh"
#include "gemm/gpu/tile_order.cuh"
#include "gpu/tile/gemm.cuh"

namespace polykern::gemm {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kTileK = 32, kStages = kTightShared ? 3 : 4;
template <class T>
constexpr int kSide = 256 / sizeof(T);

struct Work {
  RowsView left, right;
  Epilogue last;
  TileOrder order;
  int part_k;  ///< With several parts, `last.out` is the first of their float32 results.
};

template <class T, bool MnMajorRight>
struct Stage {
  Padded<T, kSide<T>, kTileK> left;
  Padded<T, MnMajorRight ? kTileK : kSide<T>, MnMajorRight ? kSide<T> : kTileK> right;
};

template <class T, class Acc, bool MnMajorRight>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_squares(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kHalf = kSide<T> / 2, kTiles = kHalf / kTile;
  if (!work.last.needed.holds()) return;
  auto* stages = dynamic_shared<Stage<T, MnMajorRight>>();
  const int squares = work.order.count(), part = blockIdx.x / squares;
  const TileOrder::Place place = work.order.place(blockIdx.x - part * squares);
  const int top = place.row * kSide<T>, left = place.column * kSide<T>;
  const int begin = part * work.part_k, end = lesser<int>(begin + work.part_k, work.left.size);

  const auto start = [&](int k0) {
    const auto start_side = [](auto& to, const RowsView& from, int row, int column) {
      start_rows<kThreads>(to, 0, from.count - row, RowLayout::whole_pieces(from.size - column),
                           static_cast<const T*>(from.elements.data) + row * from.pitch() + column,
                           from.pitch());
    };
    if (k0 < end) {
      auto& stage = stages[k0 / kTileK % kStages];
      start_side(stage.left, work.left, top, k0);
      start_side(stage.right, work.right, MnMajorRight ? k0 : left, MnMajorRight ? left : k0);
    }
    group_copies();
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) start(begin + i * kTileK);

  const int row = tile_team() % 2 * kHalf, column = tile_team() / 2 * kHalf;
  Tile<Acc> acc[kTiles][kTiles] = {};
  for (int k0 = begin; k0 < end; k0 += kTileK) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start(k0 + (kStages - 1) * kTileK);
    auto& stage = stages[k0 / kTileK % kStages];
    add_matrix_product<Read::plain, MnMajorRight ? Read::plain : Read::transposed, kTileK>(
        acc, stage.left, stage.right, row, column);
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    Accumulator results[kTiles];
#pragma unroll
    for (int j = 0; j < kTiles; ++j) results[j] = acc[i][j].as_accumulator();
    const int own = top + row + i * kTile;
    if (part > 0) {
      RowsView out = work.last.out;
      out.elements.data = static_cast<float*>(out.elements.data) + part * out.count * out.size;
      write_tiles<float>(out, own, left + column, results);
    } else if (work.last.out.dtype() == DType::float32) {
      write_wide_tiles(work.last, own, left + column, results);
    } else if constexpr (sizeof(T) == 2) {
      work.last.centers ? write_centered_tiles<T>(work.last, own, left + column, results)
                        : write_tiles<T>(work.last.out, own, left + column, results);
    }
  }
}

template <class T, class Acc, bool MnMajorRight>
void run(const RowsView& left, const RowsView& right, const Epilogue& last, int parts,
         const Context& context) {
  const Work work{left,
                  right,
                  last,
                  {last.out.count, kSide<T>, last.out.size, kSide<T>},
                  int(ceil_div(ceil_div(left.size, kTileK), parts) * kTileK)};
  launch(context, multiply_squares<T, Acc, MnMajorRight>,
         {work.order.count() * parts, kThreads, kStages * sizeof(Stage<T, MnMajorRight>)}, work);
}

}  // namespace

int count_splits(const Gemm& pass) {
  constexpr int kLeastK = 512;
  const Epilogue& last = pass.epilogue;
  if (!last.out || pass.float16_accumulators || last.add || last.centers || last.needed.count)
    return 1;
  const int side = 256 / size_of(pass.left.rows.dtype());
  const int64_t squares = ceil_div(last.out.count, side) * ceil_div(last.out.size, side);
  const int parts = lesser(2 * multiprocessor_count() / squares, pass.left.size_k() / kLeastK);
  return parts >= 4 ? parts : 1;
}

void multiply_floats_portable(const Gemm& pass, const Context& context, Workspace& workspace) {
  const bool down = pass.right.natural().mn_major;
  const RowsView left = stage(pass.left, false, true, context, workspace);
  const RowsView right = stage(pass.right, down, true, context, workspace);
  const RowsView& out = pass.epilogue.out;
  const int parts = count_splits(pass);
  float* const partials = workspace.take<float>(parts > 1 ? parts * out.count * out.size : 0);
  if (workspace.counting()) return;
  const Epilogue last = parts > 1
                            ? Epilogue{{partials, DType::float32, out.count, out.size, out.size}}
                            : pass.epilogue;
  const auto run_as = [&]<class T, class Acc>(T, Acc) {
    (down ? run<T, Acc, true> : run<T, Acc, false>)(left, right, last, parts, context);
  };
  if (pass.float16_accumulators) return run_as(Float16{}, Float16{});
  with_float_type(left.dtype(), [&](auto element) { run_as(element, float{}); });
  if (parts > 1) add_partials(partials, parts, pass.epilogue, context);
}

}  // namespace polykern::gemm
