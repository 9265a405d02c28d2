// What forward.cuh's roles share, and its three producer warps. One draws the jobs and loads their
// queries, one loads keys, and one loads values.
#pragma once

#include "ops/attention/sm90/options.cuh"
#include "ops/attention/sm90/row_job.cuh"
#include "ops/attention/sm90/tokens.cuh"

namespace polykern::attention::forward {

using namespace gpu;
using namespace gpu::hopper;

struct Work : Forward {
  QueryJobs jobs;
  Scoring scoring;
  MaskTiles masks;
  Divisor per_query, per_page;
  float score_scale, to_log2;
  int box;  ///< The keys in one copy, none of which spans two pages.
  uint32_t* drawn;
  TokenMap q_map, k_map, v_map;

  /// The query and the head of one of a job's rows.
  __device__ __forceinline__ Pair pair(const RowJob& job, int row) const {
    uint32_t query = job.first_row + row;
    const int head = job.head * per_query.value + per_query.split_off(query);
    return {int(query), head};
  }
};

template <class T, int Size, bool Plain>
struct Shared {
  static constexpr int kKeys = Size == 256 ? 80 : 128, kStages = Size == 64 ? 4 : 2, kJobs = 4;
  /// Where there is room, the results leave through shared memory in whole cache lines.
  static constexpr bool kStagesResults = Size <= 128;
  static constexpr bool kQueriesInRegisters = Size <= 128;
  struct None {};

  Panels<T, kWarpgroupRows, Size> q[kConsumerWarpgroups];
  Panels<T, kKeys, Size> k[kStages];
  Panels<T, kKeys, kValueSize<Size>> v[kStages];
  std::conditional_t<kStagesResults, Panels<T, kJobRows, Size>, None> results;
  RowJob jobs[kJobs];
  StepNote notes[kStages];
  Pipeline<kJobs> job_pipeline;
  Pipeline<1> q_pipelines[kConsumerWarpgroups];
  Pipeline<kStages> k_pipeline, v_pipeline;
  uint64_t wants_job;
};

#if POLYKERN_HOPPER

/// With several heads in a job, its rows are too irregular for TMA.
template <class T, int Size>
__device__ __forceinline__ void gather_queries(const Work& work, const RowJob& job, int first,
                                               Panels<T, kWarpgroupRows, Size>& to) {
  const int left = tile_lane() % 8 * 8;
#pragma unroll 2
  for (int row = tile_lane() / 8; row < kWarpgroupRows; row += 4) {
    const Pair own = work.pair(job, first + row);
    const T* from = work.q.at<T>(job.row, job.query_origin + own.query, own.head, 0);
#pragma unroll
    for (int panel = 0; panel < to.kPanels; ++panel) {
      const int column = panel * kPanelColumns + left;
      start_copy(&to.rows[panel][row][left ^ row % 8 * 8], from + column,
                 first + row < job.rows && column < work.size);
    }
  }
  group_copies();
  wait_for_copies<0>();
  fence_async_proxy();
}

template <class T, int Size, bool Plain>
__device__ __forceinline__ void produce_queries(const Work& work, Shared<T, Size, Plain>& shared) {
  constexpr int kKeys = Shared<T, Size, Plain>::kKeys;
  const uint32_t all = work.jobs.count();
  const int grain = work.mask ? kKeys : work.block_table ? work.box : 1;
  const bool leads = tile_lane() == 0;
  const auto draw = [&] { return shuffle(leads ? gridDim.x + atomicAdd(work.drawn, 1) : 0, 0); };
  const auto post = [&](uint32_t count, const RowJob& job) {
    shared.job_pipeline.producer_acquire(count);
    if (leads)
      shared.jobs[count % shared.kJobs] = job, arrive(shared.job_pipeline.full_barrier(count));
    sync_wave();
  };
  uint32_t count = 0;
  for (uint32_t number = blockIdx.x; number < all; number = draw()) {
    {
      RowJob job = RowJob::of<kKeys>(work, work.jobs, work.per_query, grain, number);
      if (job.steps < 0) continue;
      // Queries that see nothing take one tile of zeros, which `steps` of 1 and no keys stand for.
      job.steps = KeyWalk<kKeys, Plain>(job, work.masks).count(job.steps);
      if (job.steps == 0) job.steps = 1, job.keys = {}, job.band.present = {};
      job.out = work.out.at<T>(job.row, job.query_origin, job.head * work.per_query.value, 0);
      post(count, job);
    }
    const RowJob& job = shared.jobs[count % shared.kJobs];
    const auto run = [&](int first) {
      return TokenRun{job.row, job.head, job.query_origin + job.first_row + first,
                      job.rows - first};
    };
    const bool gathers = work.per_query.value > 1;
#pragma unroll 1
    for (int first = 0; first < kJobRows && !gathers && leads; first += kWarpgroupRows)
      prefetch_tokens(shared.q[0], work.q_map, run(first));
#pragma unroll 1
    for (int group = 0; group < kConsumerWarpgroups; ++group) {
      uint64_t& full = shared.q_pipelines[group].full_barrier(count);
      shared.q_pipelines[group].producer_acquire(count);
      if (gathers) {
        gather_queries(work, job, group * kWarpgroupRows, shared.q[group]);
        arrive(full);
      } else if (leads) {
        arrive_expect_tx(full, sizeof shared.q[0]);
        start_tokens(shared.q[group], work.q_map, run(group * kWarpgroupRows), full);
      }
    }
    shared.job_pipeline.consumer_release_alone(count);
    // Drawing late keeps the longest jobs first.
    mbarrier_wait(shared.wants_job, count++ % 2);
  }
  RowJob end = {};
  post(count, end);
}

/// Each lane copies one box of a tile.
template <bool OfValues, class T, int Size, bool Plain>
__device__ __forceinline__ void produce_keys(const Work& work, Shared<T, Size, Plain>& shared) {
  constexpr int kKeys = Shared<T, Size, Plain>::kKeys, kStepsToDraw = 3;
  auto& pipeline = OfValues ? shared.v_pipeline : shared.k_pipeline;
  const TokenMap& map = OfValues ? work.v_map : work.k_map;
  const int own = tile_lane() * work.box;
  const bool leads = tile_lane() == 0;
  for (uint32_t count = 0, step = 0;; ++count) {
    shared.job_pipeline.consumer_wait(count);
    const RowJob& job = shared.jobs[count % shared.kJobs];
    if (job.steps == 0) return;
    KeyWalk<kKeys, Plain> walk(job, work.masks);
    const int end = job.keys.end;
    const float slope =
        Plain || OfValues ? 0 : slope_of(work, work.scoring, job.sequence, job.head);
#pragma unroll 1
    for (int left = job.steps; left > 0; --left, ++step) {
      if (!OfValues && leads && left == lesser(job.steps, +kStepsToDraw)) arrive(shared.wants_job);
      const int first = end ? walk.advance() : 0;
      TokenRun run{job.row, job.key_head, job.key_origin + first + own, end - first - own};
      if (work.block_table) {
        uint32_t column = first + own;
        run.step = work.per_page.split_off(column);
        const int64_t page =
            own < kKeys && run.count > 0 ? work.block_table.integer(job.sequence, column) : 0;
        run.row = clamped<int64_t>(page, 0, work.pages - 1);
      }
      uint64_t& full = pipeline.full_barrier(step);
      const auto start = [&](auto& to) {
        if (leads) arrive_expect_tx(full, sizeof to);
        sync_wave();
        if (own < kKeys) start_tokens(to, map, run, full, own, work.box);
      };
      pipeline.producer_acquire(step);
      if constexpr (OfValues) {
        start(shared.v[step % shared.kStages]);
      } else {
        if (!Plain && leads)
          post_note(shared.notes[step % shared.kStages], work.masks,
                    {end ? walk.mask(job.head) : nullptr, first, slope});
        start(shared.k[step % shared.kStages]);
      }
    }
    shared.job_pipeline.consumer_release_alone(count);
  }
}

#endif

}  // namespace polykern::attention::forward
