// A stack's gradient on the Hopper grouped GEMM, whose K is then an expert's rows. The gathered
// operand takes the tile's short side, so the results may be stored transposed. A group's first
// step is the partial one: there a negative coordinate gives zeros in place of other experts' rows.
#include "gemm/gpu/tile_order.cuh"
#include "ops/experts/sm90/grouped_gemm.cuh"

namespace polykern::experts {
namespace {

struct Work {
  TensorMap a_map, b_map;
  Groups groups;
  Rows a;
  Strided<3> out;
  bool transposes;
  int columns;
  gemm::TileOrder order;
  int* drawn;
  int fences, skips, noepi;
};

template <class T>
using Memory = GemmMemory<T, true, true>;

#if POLYKERN_HOPPER
template <class T>
class Gradients {
 public:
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

  using Gathered = Gather<kTileDepth, kTileRows>;
  __device__ __forceinline__ void choose(Gathered& gather, const Job& job, int step) const {
    const int top = first_row(job, step);
    gather.choose([&](int row) { return top + row >= 0 ? work_.a.picks[job.first + top + row] : -1; });
  }

  template <class Stage>
  __device__ __forceinline__ void load(Stage& stage, const Job& job, int step, const Gathered& gather,
                                       uint64_t& full) const {
    if (elect_one()) {
      arrive_expect_tx(full, sizeof stage.b + (gathers() ? 0 : sizeof stage.a));
      const auto load_panels = [&](auto& to, const TensorMap& map, int left) {
#pragma unroll
        for (int i = 0; i < to.kPanels; ++i)
          tma_load(to.rows[i], &map, {left + i * kPanelColumns, first_row(job, step), job.first}, full);
      };
      load_panels(stage.b, work_.b_map, job.column);
      if (!gathers()) load_panels(stage.a, work_.a_map, job.row);
    }
    if (gathers()) gather.start(stage.a, work_.a, job.row);
  }

  template <class Wait>
  __device__ __forceinline__ void multiply(const Job& job, uint32_t fill, const Wait& wait) const {
    const uint32_t begin = fill, end = fill + shuffle(steps(job), 0);
    int skipped = shuffle(lesser(-first_row(job, 0), kTileDepth - 1) / kTile * work_.skips, 0);
    const int half = consumer_half();
    TileAccumulators acc;
#pragma unroll 1
    do {
      memory_.loads.consumer_wait(fill);
      if (work_.fences && gathers()) fence_async_proxy();
      multiply_stage<true, true, T>(acc, memory_.stages[fill % kStages], half, fill != begin, skipped);
      memory_.loads.consumer_release(fill);
      skipped = 0;
    } while (++fill != end);

    const int top = consumer_warp() * kTile;
    wait();
    if (work_.transposes) {
#pragma unroll
      for (int j = 0; j < kTileColumns / kTile; ++j)
        memory_.results.transposed.store_transposed(Tile<T>::of(acc[j]), j * kTile, top);
    } else {
#pragma unroll
      for (int j = 0; j < kTileColumns / kTile; ++j)
        memory_.results.plain.store(Tile<T>::of(acc[j]), top, j * kTile);
    }
  }

  template <class Results, class Wait>
  __device__ __forceinline__ void finish(const Job& job, Results& results, const Wait& wait) const {
    const Strided<3>& out = work_.out;
    const int rows = work_.a.size - job.row, columns = work_.columns - job.column;
    wait();
    if (work_.noepi) return;
    if (work_.transposes) {
      write_results(results.transposed, out.at<T>(job.expert, job.column, job.row), out.strides[1],
                    columns, rows);
    } else {
      write_results(results.plain, out.at<T>(job.expert, job.row, job.column), out.strides[1], rows,
                    columns);
    }
  }

 private:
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
                   kTileDepth,
                   bool(tuning("PK_WIDE", 1))});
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
                  pass.groups,
                  a,
                  pass.out,
                  transposes,
                  b.size,
                  {a.size, kTileRows, b.size, kTileColumns},
                  drawn, tuning("PK_FENCE", 1), tuning("PK_SKIP", 1), tuning("PK_NOEPI", 0)};
  const int64_t blocks =
      lesser<int64_t>(pass.groups.count * work.order.count(), multiprocessor_count());
  with_half_type(pass.out.dtype, [&]<class T>(T) {
    launch(context, multiply_transposed<T>, {blocks, kHopperThreads, sizeof(Memory<T>)}, work);
  });
}

}  // namespace polykern::experts
