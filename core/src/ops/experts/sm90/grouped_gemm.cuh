// A persistent, warp-specialised grouped GEMM with tiles of 128 x 256. Two consumer warpgroups
// multiply 64 rows each, and round their results into shared memory. A producer warp loads the
// stages by TMA, and where a cluster's two tiles have the same right operand, each block multicasts
// half of it. Gathered rows come by cp.async, from that warp if the three others run an epilogue,
// and otherwise from two of those. The last warp also posts the jobs, since any other work in a
// warp that loads would stall the tensor cores.
//
// A `Problem` is made by the whole block, and says what the tiles are:
//   kHasEpilogue                         if not, the consumers store their results by TMA
//   pairs(), job(pair)                   how many pairs there are, and this block's tile of one
//   steps(job), gathers()                how long its K is, and whether it gathers the left operand
//   load(stage, job, step, barrier)      one thread's TMA loads
//   choose(rows, job)                    the first rows of a `Gathered`
//   aim(rows, job, first)                their addresses, for `kStepsAimed` steps from `first` on
//   gather(stage, job, first, i, rows)   the copies of step `first + i`
//   multiply(job, turn, fill)            a consumer's part
//   finish(job, turn)                    the epilogue, which overlaps the next tile's products
#pragma once

#include <bit>

#include "gemm/gpu/staging.cuh"
#include "ops/experts/sm90/gather.cuh"
#include "ops/experts/sm90/jobs.cuh"

namespace polykern::experts {

constexpr int kTileRows = 128, kTileColumns = 256, kTileDepth = 64, kStages = 3;
constexpr int kEpilogueWarps = 3, kEpilogueThreads = kEpilogueWarps * kTileLanes;
constexpr int gathering_warps(bool has_epilogue) { return has_epilogue ? 1 : 2; }

template <class T, int Size, bool MnMajor>
using OperandPanels =
    std::conditional_t<MnMajor, Panels<T, kTileDepth, Size>, Panels<T, Size, kTileDepth>>;

template <class T, bool MnMajorA, bool MnMajorB, class Results>
struct GemmMemory {
  struct Stage {
    OperandPanels<T, kTileRows, MnMajorA> a;
    OperandPanels<T, kTileColumns, MnMajorB> b;
  } stages[kStages];
  Results results;
  Pipeline<kStages> loads;
  /// Both blocks release each stage, so one draws at most `kStages` + 3 jobs ahead of the other.
  JobBoard<std::bit_ceil(kStages + 3u)> jobs;
};

/// Rows that TMA and cp.async can read: the same, or a copy in the workspace.
inline Rows staged(Rows rows, const Context& context, Workspace& workspace) {
  const Strided<2>& given = rows.elements;
  const RowsView view = gemm::stage(
      {{given.data, given.dtype, rows.count, rows.size, given.strides[0], given.strides[1]}}, false,
      false, context, workspace);
  rows.elements.data = view.elements.data;
  rows.elements.strides[0] = view.pitch(), rows.elements.strides[1] = 1;
  return rows;
}

#if POLYKERN_HOPPER

using TileAccumulators = Accumulator[kTileColumns / kTile];

__device__ __forceinline__ int consumer_warp() { return uniform_warp(); }
__device__ __forceinline__ int producer_warp() { return uniform_warp() - kConsumerWarps; }
__device__ __forceinline__ int epilogue_warp() { return producer_warp() - 1; }
/// Which 64 rows of the tile a consumer has.
__device__ __forceinline__ int consumer_half() { return consumer_warp() / 4; }

/// One of the right operand's boxes. Where they are shared, each block loads every other one.
__device__ __forceinline__ void load_right(void* to, const TensorMap& map, const int (&at)[5],
                                           int box, const Job& job, uint64_t& full) {
  if (!job.shares)
    tma_load(to, &map, at, full);
  else if (box % 2 == block_in_cluster())
    tma_load_multicast(to, &map, at, full);
}

/// A consumer's wgmmas for one stage, less the `skipped` first, whose operands are zeros.
template <bool MnMajorA, bool MnMajorB, class T, class Stage>
__device__ __forceinline__ void multiply_stage(TileAccumulators& acc, const Stage& stage, int half,
                                               bool add, int skipped = 0) {
  const auto a = [&](int step) {
    if constexpr (MnMajorA)
      return stage.a.mn_major(half) + stage.a.mn_major_offset(step);
    else
      return stage.a.k_major(half * kWarpgroupRows) + stage.a.k_major_offset(step);
  };
  const auto b = [&](int step) {
    if constexpr (MnMajorB)
      return stage.b.mn_major() + stage.b.mn_major_offset(step);
    else
      return stage.b.k_major() + stage.b.k_major_offset(step);
  };
  constexpr int kSteps = kTileDepth / kTile;
  if (skipped == 0) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma<T, kTileColumns / kTile>(acc, a(step), b(step), add || step > 0);
    wgmma_commit();
    wgmma_wait();
  } else {
#pragma unroll 1
    for (int step = skipped; step < kSteps; ++step) {
      wgmma_fence();
      wgmma<T, kTileColumns / kTile>(acc, a(step), b(step), add || step > skipped);
      wgmma_commit();
      wgmma_wait();
    }
  }
  fence_operand(acc);
}

/// Calls `body(job, turn, fill)` for each of the block's tiles, with the number of its first stage.
template <class Problem, class Memory, class Body>
__device__ __forceinline__ void for_each_job(const Problem& problem, Memory& memory,
                                             const Body& body) {
  for (uint32_t turn = 0, fill = 0;; ++turn) {
    const Job job = memory.jobs.take(turn);
    if (job.expert < 0) break;
    body(job, turn, fill);
    fill += problem.steps(job);
  }
}

template <bool Loads, bool Gathers, class Problem, class Memory>
__device__ __forceinline__ void fill_stages(const Problem& problem, Memory& memory) {
  for_each_job(problem, memory, [&](const Job& job, uint32_t, uint32_t fill) {
    constexpr int kRun = Gathers ? Problem::kStepsAimed : 1;
    typename Problem::Gathered rows;
    const int steps = problem.steps(job);
    if (Gathers) problem.choose(rows, job);
#pragma unroll 1
    for (int first = 0; first < steps; first += kRun) {
      if (Gathers) problem.aim(rows, job, first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i == steps) break;
        auto& stage = memory.stages[fill % kStages];
        uint64_t& full = memory.loads.full_barrier(fill);
        memory.loads.producer_acquire(fill++);
        if (Loads && elect_one()) problem.load(stage, job, first + i, full);
        if (Gathers) problem.gather(stage, job, first, i, rows), arrive_after_copies(full);
        sync_wave();
      }
    }
  });
}

template <class Problem, class Work, class Memory>
__device__ __forceinline__ void run_grouped_gemm(const Work& work, Memory& memory) {
  constexpr bool kHasEpilogue = Problem::kHasEpilogue;
  constexpr int kGatherers = gathering_warps(kHasEpilogue) * kTileLanes;
  const Problem problem(work, memory);
  if (threadIdx.x == 0) {
    memory.loads.prepare(1 + problem.gathers() * kGatherers, 2 * kConsumerWarps);
    memory.jobs.prepare(kHopperThreads - (kHasEpilogue || problem.gathers() ? 0 : kGatherers));
  }
  cluster_sync();

  const int warp = producer_warp();
  if (warp < 0) {
    for_each_job(problem, memory, [&](const Job& job, uint32_t turn, uint32_t fill) {
      problem.multiply(job, turn, fill);
    });
    if (!kHasEpilogue) wait_for_bulk_reads();
  } else if (warp == 0) {
    if (kHasEpilogue && problem.gathers())
      fill_stages<true, kHasEpilogue>(problem, memory);
    else
      fill_stages<true, false>(problem, memory);
  } else if (kHasEpilogue || warp == 3) {
    const auto post = [&](uint32_t turn) {
      sync_wave();
      if (threadIdx.x == kHopperThreads - 1) memory.jobs.post(problem, work.drawn, turn);
      sync_wave();
    };
    post(0);
    for_each_job(problem, memory, [&](const Job& job, uint32_t turn, uint32_t) {
      post(turn + 1);
      if constexpr (kHasEpilogue) problem.finish(job, turn);
    });
  } else if (problem.gathers()) {
    fill_stages<false, true>(problem, memory);
  }
  // The other block may still arrive at this one's barriers.
  cluster_sync_relaxed();
}

#endif

}  // namespace polykern::experts
