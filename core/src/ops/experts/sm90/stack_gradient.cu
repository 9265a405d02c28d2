// A stack's gradient on the Hopper grouped GEMM, whose K is then an expert's rows. The gathered
// operand takes the tile's short side, so the results may be stored transposed. A group's first
// step is the partial one: there a negative coordinate gives zeros in place of other experts' rows.
#include "ops/experts/sm90/grouped_gemm.cuh"

namespace polykern::experts {
namespace {

struct Work {
  TensorMap a_map, b_map, out_map;
  Groups groups;
  Rows a;
  bool transposes;
  int down, across;  // Each expert's tiles.
  int* drawn;

  POLYKERN_INLINE int pairs_each() const { return (down * across + 1) / 2; }
};

/// A consumer's results, as four boxes.
template <class T>
union Boxes {
  Panels<T, kWarpgroupRows, kTileColumns> plain;
  Panels<T, kTileColumns, kWarpgroupRows> transposed;
};

template <class T>
using Memory = GemmMemory<T, true, true, Boxes<T>[kConsumerWarpgroups]>;

#if POLYKERN_HOPPER
template <class T>
class Gradients {
 public:
  static constexpr bool kHasEpilogue = false;
  static constexpr int kStepsAimed = 1;

  __device__ __forceinline__ Gradients(const Work& work, Memory<T>& memory)
      : work_(work), memory_(memory) {}

  __device__ __forceinline__ bool gathers() const { return work_.a.picks; }
  __device__ __forceinline__ uint32_t pairs() const {
    return work_.groups.count * work_.pairs_each();
  }
  /// An idle expert takes one step, of zeros.
  __device__ __forceinline__ int steps(const Job& job) const {
    return greater((job.count + kTileDepth - 1) / kTileDepth, 1);
  }

  /// A tile past the last column reads zeros, and TMA stores none of it.
  __device__ __forceinline__ Job job(int pair) const {
    const int each = work_.pairs_each(), expert = pair / each;
    const int first = work_.groups.offsets[expert], end = work_.groups.offsets[expert + 1];
    const PairedTile tile(pair % each, work_.down, work_.across);
    const int row = tile.row * kTileRows, column = tile.column * kTileColumns;
    return {expert, first, end - first, row, column, tile.shares};
  }

  using Gathered = Gather<T, kTileDepth, kTileRows, gathering_warps(kHasEpilogue)>;
  __device__ __forceinline__ void choose(Gathered& rows, const Job& job) const {
    const int top = first_row(job, 0);
    rows.choose(work_.a.picks + job.first + top, [&](int row) { return row >= -top; });
  }
  __device__ __forceinline__ void aim(Gathered& rows, const Job& job, int step) const {
    rows.aim(work_.a, job.row);
    if (step + 1 < steps(job))
      rows.choose(work_.a.picks + job.first + first_row(job, step + 1), [](int) { return true; });
  }

  template <class Stage>
  __device__ __forceinline__ void gather(Stage& stage, const Job& job, int step, int,
                                         const Gathered& rows) const {
    rows.start(stage.a, 0, [&](int row) { return row >= -first_row(job, step); });
  }

  template <class Stage>
  __device__ __forceinline__ void load(Stage& stage, const Job& job, int step,
                                       uint64_t& full) const {
    const int top = first_row(job, step);
    arrive_expect_tx(full, sizeof stage.b + (gathers() ? 0 : sizeof stage.a));
#pragma unroll
    for (int i = 0; i < stage.b.kPanels; ++i) {
      load_right(stage.b.rows[i], work_.b_map, {job.column + i * kPanelColumns, top, job.first}, i,
                 job, full);
    }
#pragma unroll
    for (int i = 0; i < stage.a.kPanels && !gathers(); ++i)
      tma_load(stage.a.rows[i], &work_.a_map, {job.row + i * kPanelColumns, top, job.first}, full);
  }

  __device__ __forceinline__ void multiply(const Job& job, uint32_t, uint32_t fill) const {
    const uint32_t begin = fill, end = fill + shuffle(steps(job), 0);
    int skipped = shuffle(lesser(-first_row(job, 0), kTileDepth - 1) / kTile, 0);
    const int half = consumer_half();
    TileAccumulators acc;
#pragma unroll 1
    do {
      memory_.loads.consumer_wait(fill);
      if (gathers()) fence_async_proxy();
      multiply_stage<true, true, T>(acc, memory_.stages[fill % kStages], half, fill != begin,
                                    skipped);
      memory_.loads.consumer_release_in_cluster(fill);
      skipped = 0;
    } while (++fill != end);
    store(job, half, acc);
  }

 private:
  __device__ __forceinline__ void store(const Job& job, int half,
                                        const TileAccumulators& acc) const {
    Boxes<T>& boxes = memory_.results[half];
    const int top = consumer_warp() % 4 * kTile, row = job.row + half * kWarpgroupRows;
    const bool leads = threadIdx.x % kWarpgroupThreads == 0;
    if (leads) wait_for_bulk_reads();
    named_barrier_sync(1 + half, kWarpgroupThreads);
    if (work_.transposes) {
#pragma unroll
      for (int j = 0; j < kTileColumns / kTile; ++j)
        boxes.transposed.store_transposed(Tile<T>::of(acc[j]), j * kTile, top);
    } else {
#pragma unroll
      for (int j = 0; j < kTileColumns / kTile; ++j)
        boxes.plain.store(Tile<T>::of(acc[j]), top, j * kTile);
    }
    fence_async_proxy();
    named_barrier_sync(1 + half, kWarpgroupThreads);
    if (!leads) return;
#pragma unroll
    for (int i = 0; i < boxes.plain.kPanels; ++i) {
      const int column = job.column + i * kPanelColumns;
      const bool flips = work_.transposes;
      tma_store(&work_.out_map, {flips ? row : column, flips ? column : row, job.expert},
                boxes.plain.rows[i]);
    }
  }

  /// Within the group, so that the last step ends where it does.
  __device__ __forceinline__ int first_row(const Job& job, int step) const {
    return job.count - (steps(job) - step) * kTileDepth;
  }

  const Work& work_;
  Memory<T>& memory_;
};
#endif

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(kHopperThreads, 1)
    multiply_transposed(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  run_grouped_gemm<Gradients<T>>(work, *dynamic_shared<Memory<T>>());
#endif
}

/// Its axes are the columns, the rows within a group, and the group's first row.
TensorMap map_groups(const Rows& rows) {
  const uint64_t count = rows.count, pitch = 2 * rows.elements.strides[0];
  return describe({rows.elements.data,
                   2,
                   {uint64_t(rows.size), count, count + 1, 1, 1},
                   {pitch, pitch},
                   kTileDepth});
}

TensorMap map_gradient(const StackGradient& pass) {
  const int64_t* strides = pass.out.strides;
  return describe(
      {pass.out.data,
       2,
       {uint64_t(pass.right.size), uint64_t(pass.left.size), uint64_t(pass.groups.count), 1, 1},
       {2 * uint64_t(strides[1]), 2 * uint64_t(strides[0])},
       kWarpgroupRows});
}

}  // namespace

void find_stack_gradient_hopper(const StackGradient& pass, const Context& context,
                                Workspace& workspace) {
  const Rows left = staged(pass.left, context, workspace);
  const Rows right = staged(pass.right, context, workspace);
  int* const drawn = take_counter(context, workspace);
  if (workspace.counting()) return;
  const bool transposes = right.picks;
  const Rows &a = transposes ? right : left, &b = transposes ? left : right;
  const Work work{a.picks ? TensorMap{} : map_groups(a),
                  map_groups(b),
                  map_gradient(pass),
                  pass.groups,
                  a,
                  transposes,
                  int(ceil_div(a.size, kTileRows)),
                  int(ceil_div(b.size, kTileColumns)),
                  drawn};
  const int64_t blocks = blocks_for_pairs(int64_t{pass.groups.count} * work.pairs_each());
  with_half_type(pass.out.dtype, [&]<class T>(T) {
    launch(context, multiply_transposed<T>, {blocks, kHopperThreads, sizeof(Memory<T>)}, work);
  });
}

}  // namespace polykern::experts
