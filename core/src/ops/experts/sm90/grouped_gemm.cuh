// A persistent, warp-specialised grouped GEMM with tiles of 128 x 256. A producer warp draws tiles
// from a counter and loads them, by TMA or, where rows are gathered, by cp.async. Two consumer
// warpgroups multiply 64 rows each, and round their results into shared memory. From there three
// more warps run the epilogue, while the next tile is being multiplied. Where TMA can store the
// results as they are, those three warps help to gather instead.
//
// A `Problem` is made by the whole block, and says what the tiles are:
//   kProducerWarps              1, or 4 if it has no epilogue
//   tiles(), job(number)        how many there are, and where one lies
//   steps(job), gathers()       how long its K is, and whether cp.async loads the left operand
//   choose(gather, job, step)   the gathered rows, which are looked up before the stage is free
//   load(stage, job, step, gather, barrier)
//   multiply(job, turn, fill)   a consumer's part
//   finish(job, turn)           the epilogue
#pragma once

#include "gemm/gpu/staging.cuh"
#include "gpu/arch/sm90/panels.cuh"
#include "ops/experts/kernels.h"

namespace polykern::experts {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kTileRows = 128, kTileColumns = 256, kTileDepth = 64;
constexpr int kStages = 3, kJobs = 4;
constexpr int kEpilogueWarps = 3, kEpilogueThreads = kEpilogueWarps * kTileLanes;

/// A tile, and the `count` sorted rows from `first` on that it needs. None has a negative expert.
struct Job {
  int expert, first, count, row, column;
};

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
  Pipeline<kJobs> posts;
  Job jobs[kJobs];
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

/// Counts the tiles that have been drawn, after each block's first.
inline int* take_counter(const Context& context, Workspace& workspace) {
  int* counter = workspace.take<int>(1);
  if (!workspace.counting()) fill_bytes(context, counter, 0, sizeof *counter);
  return counter;
}

#if POLYKERN_HOPPER

using TileAccumulators = Accumulator[kTileColumns / kTile];

__device__ __forceinline__ int epilogue_warp() { return uniform_warp() - 1; }
__device__ __forceinline__ int consumer_warp() { return uniform_warp() - 4; }
/// Which 64 rows of the tile a consumer has.
__device__ __forceinline__ int consumer_half() { return consumer_warp() / 4; }

/// The rows of a tensor that a producer warp gathers into a stage's panels.
template <int Rows, int Columns, int Warps>
class Gather {
  static constexpr int kAcross = Columns / 8, kDown = kTileLanes / kAcross, kOwn = Rows / Warps;

 public:
  /// `pick(row)` is the tensor's row for a row of the panels, or -1 for zeros.
  template <class Pick>
  __device__ __forceinline__ void choose(const Pick& pick) {
#pragma unroll
    for (int i = 0; i < kOwn / kDown; ++i) picks_[i] = pick(row(i));
  }

  /// Of the columns from `left` on.
  template <class T>
  __device__ __forceinline__ void start(Panels<T, Rows, Columns>& to, const experts::Rows& from,
                                        int left) const {
    const int column = tile_lane() % kAcross * 8, pitch = from.elements.strides[0] * sizeof(T);
    const int least = left + column < from.size ? 0 : INT32_MAX;
    const T* const corner = static_cast<const T*>(from.elements.data) + left + column;
#pragma unroll
    for (int i = 0; i < kOwn / kDown; ++i) {
      start_row_copy(to.at(row(i), column), moved(corner, picks_[i], pitch), picks_[i] >= least);
    }
  }

 private:
  __device__ __forceinline__ static int row(int i) {
    return (Warps > 1 ? tile_team() * kOwn : 0) + i * kDown + tile_lane() / kAcross;
  }

  int picks_[kOwn / kDown];
};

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

template <class Memory>
__device__ __forceinline__ Job take_job(Memory& memory, uint32_t turn) {
  memory.posts.consumer_wait(turn);
  const Job job = memory.jobs[turn % kJobs];
  memory.posts.consumer_release_alone(turn);
  return job;
}

template <class Problem, class Memory>
__device__ __forceinline__ void produce(const Problem& problem, Memory& memory, int* drawn) {
  const bool leads = threadIdx.x == 0;
  const auto post = [&](uint32_t turn, uint32_t number) {
    if (leads) {
      const Job job = number < problem.tiles() ? problem.job(number) : Job{-1};
      memory.posts.producer_acquire(turn);
      memory.jobs[turn % kJobs] = job;
      arrive(memory.posts.full_barrier(turn));
    }
    sync_wave();
    return take_job(memory, turn);
  };
  Job job = post(0, blockIdx.x), next;
  typename Problem::Gathered gather;
  for (uint32_t turn = 1, fill = 0; job.expert >= 0; ++turn, job = next) {
    const uint32_t number = leads ? atomicAdd(drawn, 1) : 0;
    const int steps = problem.steps(job);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++fill) {
      if (problem.gathers()) problem.choose(gather, job, step);
      memory.loads.producer_acquire(fill);
      uint64_t& full = memory.loads.full_barrier(fill);
      problem.load(memory.stages[fill % kStages], job, step, gather, full);
      if (problem.gathers()) arrive_after_copies(full);
      sync_wave();
      if (step == greater(steps - 2, 0)) next = post(turn, gridDim.x + number);
    }
  }
}

template <class Problem, class Work, class Memory>
__device__ __forceinline__ void run_grouped_gemm(const Work& work, Memory& memory) {
  constexpr int kProducerWarps = Problem::kProducerWarps;
  const Problem problem(work, memory);
  if (threadIdx.x == 0) {
    memory.loads.prepare(1 + problem.gathers() * kProducerWarps * kTileLanes, kConsumerWarps);
    memory.posts.prepare(
        1, kHopperThreads - (kProducerWarps > 1 && !problem.gathers()) * kEpilogueThreads);
  }
  __syncthreads();

  if (uniform_warp() < kProducerWarps) {
    if (problem.gathers() || uniform_warp() == 0) produce(problem, memory, work.drawn);
  } else if (consumer_warp() >= 0) {
    for (uint32_t turn = 0, fill = 0;; ++turn) {
      const Job job = take_job(memory, turn);
      if (job.expert < 0) break;
      problem.multiply(job, turn, fill);
      fill += problem.steps(job);
    }
    if (kProducerWarps > 1) wait_for_bulk_reads();
  } else if constexpr (kProducerWarps == 1) {
    for (uint32_t turn = 0;; ++turn) {
      const Job job = take_job(memory, turn);
      if (job.expert < 0) break;
      problem.finish(job, turn);
    }
  }
}

#endif

}  // namespace polykern::experts
