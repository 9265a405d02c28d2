// A stack's gradient on the Hopper grouped GEMM, whose K is then an expert's rows. The gathered
// operand takes the tile's short side, so the results may be stored transposed. A group's first
// step is the partial one: there a negative coordinate gives zeros in place of other experts' rows.
#include "gemm/gpu/tile_order.cuh"
#include "ops/experts/sm90/grouped_gemm.cuh"

namespace polykern::experts {
namespace {

struct Work {
  TensorMap a_map, b_map, out_map;
  Groups groups;
  Rows a;
  bool transposes;
  gemm::TileOrder order;
  int* drawn;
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
  static constexpr int kProducerWarps = 4;

  __device__ __forceinline__ Gradients(const Work& work, Memory<T>& memory)
      : work_(work), memory_(memory) {}

  __device__ __forceinline__ bool gathers() const { return work_.a.picks; }
  __device__ __forceinline__ uint32_t tiles() const {
    return work_.groups.count * work_.order.count();
  }
  /// An idle expert takes one step, of zeros.
  __device__ __forceinline__ int steps(const Job& job) const {
    return greater((job.count + kTileDepth - 1) / kTileDepth, 1);
  }

  __device__ __forceinline__ Job job(int number) const {
    const int each = work_.order.count(), expert = number / each;
    const int first = work_.groups.offsets[expert], end = work_.groups.offsets[expert + 1];
    const gemm::TileOrder::Place place = work_.order.place(number % each);
    return {expert, first, end - first, place.row * kTileRows, place.column * kTileColumns};
  }

  using Gathered = Gather<kTileDepth, kTileRows, kProducerWarps>;
  __device__ __forceinline__ void choose(Gathered& gather, const Job& job, int step) const {
    const int top = first_row(job, step);
    gather.choose(
        [&](int row) { return top + row >= 0 ? work_.a.picks[job.first + top + row] : -1; });
  }

  template <class Stage>
  __device__ __forceinline__ void load(Stage& stage, const Job& job, int step,
                                       const Gathered& gather, uint64_t& full) const {
    if (uniform_warp() == 0 && elect_one()) {
      arrive_expect_tx(full, sizeof stage.b + (gathers() ? 0 : sizeof stage.a));
      const auto load_panels = [&](auto& to, const TensorMap& map, int left) {
#pragma unroll
        for (int i = 0; i < to.kPanels; ++i)
          tma_load(to.rows[i], &map, {left + i * kPanelColumns, first_row(job, step), job.first},
                   full);
      };
      load_panels(stage.b, work_.b_map, job.column);
      if (!gathers()) load_panels(stage.a, work_.a_map, job.row);
    }
    if (gathers()) gather.start(stage.a, work_.a, job.row);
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
      memory_.loads.consumer_release(fill);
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
__global__ void __launch_bounds__(kHopperThreads, 1)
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
                  {a.size, kTileRows, b.size, kTileColumns},
                  drawn};
  const int64_t blocks =
      lesser<int64_t>(pass.groups.count * work.order.count(), multiprocessor_count());
  with_half_type(pass.out.dtype, [&]<class T>(T) {
    launch(context, multiply_transposed<T>, {blocks, kHopperThreads, sizeof(Memory<T>)}, work);
  });
}

}  // namespace polykern::experts
