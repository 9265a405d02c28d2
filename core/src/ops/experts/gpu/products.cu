// The portable grouped GEMM. A block takes a tile of one expert's rows, which it gathers as it
// loads them, and each of its four teams a quarter. The grid has room for any routing, and the
// blocks left over end at once, so the host never waits and an idle expert is never read.
//
// When experts have few rows each, the tiles are low, narrow and deep, so that many blocks read.
#include "gemm/gpu/tile_order.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/gemm.cuh"
#include "ops/experts/gpu/blocks.cuh"
#include "ops/experts/gpu/stack_loaders.cuh"

namespace polykern::experts {
namespace {

constexpr int kFewRows = 16;

struct Work {
  LaidOutProduct pass;
  OrientedStack stack;
  RowLayout x_layout;
  gemm::TileOrder order;
};

template <class Element, bool Few, bool MnMajor, bool Quantized>
struct Tiling {
  using T = Element;
  static constexpr int kRows = Few ? kFewRows : 256 / sizeof(T), kColumns = Few ? 64 : kRows;
  static constexpr int kDepth = Few ? (kTightShared ? 64 : 128) : 32, kTeamsDown = Few ? 1 : 2;
  static constexpr int kTeamRows = kRows / kTeamsDown, kTeamColumns = kColumns * kTeamsDown / 4;
  static constexpr Read kRight = MnMajor ? Read::plain : Read::transposed;
  using Loader = std::conditional_t<Quantized, QuantizedLoader<T, kColumns, kDepth, MnMajor>,
                                    FloatLoader<T, kColumns, kDepth, MnMajor>>;

  struct Stage {
    Padded<T, kRows, kDepth> x;
    typename Loader::Stage stack;
  };
  /// Two blocks then fit on an A100, beside their static memory.
  static constexpr int kBudget = lesser<int>(kSharedBytes - 2048, 78 << 10);
  static constexpr int kStages =
      lesser<int>(4, (kBudget - sizeof(typename Loader::Memory)) / sizeof(Stage));
  static_assert(kStages >= 2);

  union Memory {
    struct {
      Stage stages[kStages];
      typename Loader::Memory loader;
    } loop;
    Padded<float, kTeamRows, kColumns> results;
  };
};

template <class Tiles>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_groups(const POLYKERN_GRID_CONSTANT Work work) {
  using T = typename Tiles::T;
  constexpr int kStages = Tiles::kStages, kDepth = Tiles::kDepth, kHalf = Tiles::kColumns / 2;
  const LaidOutProduct& pass = work.pass;
  const gemm::TileOrder::Place place = work.order.place(blockIdx.x);
  const Block block = find_block(pass.groups, Tiles::kRows, place.row);
  if (block.count == 0) return;

  __shared__ const T* rows[Tiles::kRows];
  if (threadIdx.x < Tiles::kRows) {
    rows[threadIdx.x] = static_cast<const T*>(pass.x.elements.data) +
                        pass.x.offset(block.first + lesser<int>(threadIdx.x, block.count - 1));
  }
  __syncthreads();

  const bool gated = pass.epilogue == Epilogue::gate, apart = gated && !pass.gate.interleaved;
  const int first = place.column * (apart ? kHalf : Tiles::kColumns);
  const int present = (apart ? pass.width() : pass.columns()) - first;
  const Half halves[] = {{first, present},
                         {first + (apart ? pass.width() : kHalf), present - (apart ? 0 : kHalf)}};

  auto& memory = *dynamic_shared<typename Tiles::Memory>();
  const int steps = ceil_div(pass.x.size, kDepth);
  const auto start = [&](int step) {
    if (step < steps) {
      auto& stage = memory.loop.stages[step % kStages];
      RowLayout layout = work.x_layout;
      layout.size -= step * kDepth;
      start_rows<kThreads>(stage.x, 0, block.count, layout,
                           [&](int row) { return rows[row] + step * kDepth * layout.stride; });
      Tiles::Loader::start(stage.stack, work.stack, block.expert, halves, step * kDepth);
    }
    group_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) start(step);

  const int top = tile_team() % Tiles::kTeamsDown * Tiles::kTeamRows;
  const int left = tile_team() / Tiles::kTeamsDown * Tiles::kTeamColumns;
  constexpr int kDown = Tiles::kTeamRows / kTile, kAcross = Tiles::kTeamColumns / kTile;
  Accumulator acc[kDown][kAcross] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    auto& stage = memory.loop.stages[step % kStages];
    auto* matrices = Tiles::Loader::prepare(stage.stack, memory.loop.loader, work.stack, step);
    __syncthreads();
    start(step + kStages - 1);
    add_matrix_product<Read::plain, Tiles::kRight, kDepth>(acc, stage.x, matrices[left / kHalf],
                                                           top, left % kHalf);
  }

#pragma unroll 1
  for (int done = 0; done < block.count; done += Tiles::kTeamRows) {
    __syncthreads();
    if (top == done) {
#pragma unroll
      for (int i = 0; i < kDown * kAcross; ++i) {
        acc[i / kAcross][i % kAcross].store(memory.results, i / kAcross * kTile,
                                            left + i % kAcross * kTile);
      }
    }
    __syncthreads();
    const Block part{block.expert, block.first + done,
                     lesser(block.count - done, +Tiles::kTeamRows)};
    finish<T>(pass, {memory.results.at(0, 0), sizeof memory.results.rows[0] / sizeof(float),
                     Tiles::kColumns, place.column * (gated ? kHalf : Tiles::kColumns), part});
  }
}

template <class Tiles>
void run(const Product& pass, const OrientedStack& stack, const Context& context) {
  const Work work{LaidOutProduct(pass),
                  stack,
                  {pass.x.elements, pass.x.size},
                  {pass.groups.most_tiles(Tiles::kRows), 1, pass.columns(), Tiles::kColumns}};
  launch(context, multiply_groups<Tiles>,
         {work.order.count(), kThreads, sizeof(typename Tiles::Memory)}, work);
}

OrientedStack orient(const Product& pass, bool transposed) {
  const Stack& stack = pass.stack;
  Strided<3> values = stack.values;
  if (transposed) std::swap(values.strides[1], values.strides[2]);
  // The ups' columns start where the gates' end.
  const bool apart = pass.epilogue == Epilogue::gate && !pass.gate.interleaved;
  const int size = !transposed ? stack.size >> stack.nibbles() : apart ? pass.width() : stack.rows;
  return {values,
          stack.scale,
          {values, size},
          pass.x.size,
          stack.group ? __builtin_ctz(stack.group) : 30,
          stack.nibbles()};
}

}  // namespace

void multiply_portable(const Product& pass, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  if (suits_strips(pass)) return multiply_in_strips(pass, context);
  const bool quantized = pass.stack.quantized();
  const bool transposed = !quantized && pass.stack.values.strides[1] == 1;
  const bool mn_major = pass.backward != transposed;
  const OrientedStack stack = orient(pass, transposed);
  const bool few = pass.groups.most_rows <= int64_t{kFewRows} * pass.groups.count;
  with_float_type(pass.out.dtype, [&]<class T>(T) {
    const auto run_as = [&]<bool Few>(std::bool_constant<Few>) {
      if (!quantized) {
        (mn_major ? run<Tiling<T, Few, true, false>>
                  : run<Tiling<T, Few, false, false>>)(pass, stack, context);
      } else {
        (mn_major ? run<Tiling<T, false, true, true>>
                  : run<Tiling<T, Few, false, true>>)(pass, stack, context);
      }
    };
    few ? run_as(std::bool_constant<sizeof(T) == 2>{}) : run_as(std::false_type{});
  });
}

}  // namespace polykern::experts
