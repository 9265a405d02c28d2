// The backward pass for heads of over 128 channels, whose gradients don't fit the registers all at
// once. So each launch finds only some, and recomputes the scores: dq, and then dk and dv together
// or one after the other. That takes more products than FlashAttention-3 does, but no atomics and
// no waits between the warpgroups.
//
// The kernel is persistent. A job's 128 rows stay in shared memory, and two consumer warpgroups
// take 64 each. One producer thread streams the other side past them. Each side has a first tensor,
// q or k, and a second, grad_out or v.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/attention/sm90/row_job.cuh"
#include "ops/attention/sm90/score_gradients.cuh"

namespace polykern::attention {
namespace wide {

using namespace gpu;
using namespace gpu::hopper;

enum Wanted { kGradQ = 1, kGradK = 2, kGradV = 4 };

struct Work : HopperGradients {
  QueryJobs query_jobs;
  Divisor per_query;
};

template <class T, int Size, bool Plain, int Wants>
struct Shared {
  static constexpr bool kKeysDown = Wants != kGradQ, kHasGradScores = Wants != kGradV;
  static constexpr int kColumns = Wants == (kGradK | kGradV) ? 32 : 64, kStrips = kColumns / kTile;
  static constexpr int kFirstStages = kColumns == 32 ? 4 : 2;
  static constexpr int kSecondStages = Size == 256 && kHasGradScores ? 1 : kFirstStages;
  using Job = std::conditional_t<kKeysDown, KeyJob, RowJob>;

  Panels<T, kJobRows, Size> own_first;
  Panels<T, kHasGradScores ? kJobRows : 8, kValueSize<Size>> own_second;
  Panels<T, kColumns, Size> first[kFirstStages];
  Panels<T, kColumns, kValueSize<Size>> second[kSecondStages];
  /// They come with the queries.
  QueryFacts facts[kKeysDown ? kFirstStages * kStrips : kJobRows / kTile];
  StepNote notes[kFirstStages];
  Job jobs[2];
  Pipeline<1> job_pipeline;
  Pipeline<kFirstStages> first_pipeline;
  Pipeline<kSecondStages> second_pipeline;
};

#if POLYKERN_HOPPER

/// The strip of a job's first query.
__device__ __forceinline__ int64_t strip_of(const Work& work, const RowJob& job) {
  const Slots& slots = work.query_slots;
  return slots.strip(job.head, slots.first(job.sequence)) + job.first_row / kTile;
}

template <class T, int Size, bool Plain, int Wants>
class Producer {
  using Memory = Shared<T, Size, Plain, Wants>;
  static constexpr int kColumns = Memory::kColumns;

 public:
  __device__ __forceinline__ Producer(const Work& work, Memory& shared)
      : work_(work), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const uint32_t all = Memory::kKeysDown ? work_.schedule.jobs() : work_.query_jobs.count();
    for (uint32_t number; (number = atomicAdd(work_.drawn + __ffs(Wants) - 1, 1)) < all;) {
      if constexpr (Memory::kKeysDown) {
        take_keys(number);
      } else {
        take_queries(number);
      }
    }
    shared_.job_pipeline.producer_acquire(jobs_);
    shared_.jobs[jobs_ % 2].steps = -1;
    arrive(shared_.job_pipeline.full_barrier(jobs_));
  }

 private:
  __device__ __forceinline__ void take_keys(uint32_t number) {
    KeyJob job(work_, number, kColumns);
    if (job.steps < 0) return;
    QueryWalk<kColumns, Plain> walk(work_, job, true);
    const TokenRun own{job.row, job.key_head, job.key_origin + job.keys.begin,
                       job.keys.end - job.keys.begin};
    take(job, own, work_.k_map, work_.v_map, [&] {
      walk.skip();
      start_step(work_.q_map, work_.grad_out_map, walk.run(job), walk.step.strip(work_, job),
                 [&] { return walk.note(work_, job); });
      walk.step.advance(job, kColumns);
    });
  }

  __device__ __forceinline__ void take_queries(uint32_t number) {
    RowJob job = RowJob::of<kColumns>(work_, work_.query_jobs, work_.per_query,
                                      work_.mask ? kColumns : 1, number);
    if (job.steps < 0) return;
    KeyWalk<kColumns, Plain> walk(job, work_.masks);
    job.steps = walk.count(job.steps);
    const TokenRun own{job.row, job.head, job.query_origin + job.first_row, job.rows};
    take(job, own, work_.q_map, work_.grad_out_map, [&] {
      const int key = walk.advance();
      start_step(work_.k_map, work_.v_map,
                 {job.row, job.key_head, job.key_origin + key, job.keys.end - key}, 0, [&] {
                   return StepNote{walk.mask(job.head), key,
                                   slope_of(work_, work_.scoring, job.sequence, job.head)};
                 });
    });
  }

  template <class StartStep>
  __device__ __forceinline__ void take(const typename Memory::Job& job, const TokenRun& own,
                                       const TokenMap& first, const TokenMap& second,
                                       const StartStep& start_next) {
    prefetch_tokens(shared_.own_first, first, own);
    if (Memory::kHasGradScores) prefetch_tokens(shared_.own_second, second, own);
    // There is room for a step before there is for the job's own rows.
#pragma unroll 1
    for (int i = 0; i < greater(job.steps, 1); ++i) {
      if (job.steps > 0) start_next();
      if (i > 0) continue;
      uint64_t& full = shared_.job_pipeline.full_barrier(jobs_);
      shared_.job_pipeline.producer_acquire(jobs_);
      shared_.jobs[jobs_++ % 2] = job;
      arrive_expect_tx(full, sizeof shared_.own_first +
                                 (Memory::kHasGradScores ? sizeof shared_.own_second : 0) +
                                 (Memory::kKeysDown ? 0 : sizeof shared_.facts));
      start_tokens(shared_.own_first, first, own, full);
      if (Memory::kHasGradScores) start_tokens(shared_.own_second, second, own, full);
      if constexpr (!Memory::kKeysDown)
        start_counted_copy(shared_.facts, work_.facts + strip_of(work_, job), sizeof shared_.facts,
                           full);
    }
  }

  template <class Note>
  __device__ __forceinline__ void start_step(const TokenMap& first, const TokenMap& second,
                                             const TokenRun& run, int64_t strip, const Note& note) {
    constexpr int kFactBytes = Memory::kKeysDown ? Memory::kStrips * sizeof(QueryFacts) : 0;
    const int stage = steps_ % Memory::kFirstStages;
    uint64_t& full = shared_.first_pipeline.full_barrier(steps_);
    const StepNote own = Plain ? StepNote{} : note();
    shared_.first_pipeline.producer_acquire(steps_);
    if (!Plain) post_note(shared_.notes[stage], work_.masks, own);
    arrive_expect_tx(full, sizeof shared_.first[0] + kFactBytes);
    start_tokens(shared_.first[stage], first, run, full);
    if (kFactBytes)
      start_counted_copy(shared_.facts + stage * Memory::kStrips, work_.facts + strip, kFactBytes,
                         full);

    uint64_t& second_full = shared_.second_pipeline.full_barrier(steps_);
    shared_.second_pipeline.producer_acquire(steps_);
    arrive_expect_tx(second_full, sizeof shared_.second[0]);
    start_tokens(shared_.second[steps_++ % Memory::kSecondStages], second, run, second_full);
  }

  const Work& work_;
  Memory& shared_;
  uint32_t jobs_ = 0, steps_ = 0;
};

template <class T, int Size, bool Plain, int Wants>
class Consumer {
  using Memory = Shared<T, Size, Plain, Wants>;
  using Job = typename Memory::Job;
  static constexpr bool kKeysDown = Memory::kKeysDown, kHasGradScores = Memory::kHasGradScores;

 public:
  __device__ __forceinline__ Consumer(const Work& work, Memory& shared, int warp)
      : work_(work), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (uint32_t jobs = 0;; ++jobs) {
      shared_.job_pipeline.consumer_wait(jobs);
      const Job& job = shared_.jobs[jobs % 2];
      const int steps = shuffle(job.steps, 0);
      if (steps < 0) break;
#pragma unroll
      for (Accumulator& tile : of_first_) tile = {};
#pragma unroll
      for (Accumulator& tile : of_second_) tile = {};
      // Without this wait, ptxas would add one to every step.
      pin(), wgmma_wait();
      if constexpr (kKeysDown) {
        Step step(job);
#pragma unroll 1
        for (int i = 0; i < steps; ++i, step.advance(job, Memory::kColumns))
          take(job, i > 0, job.keys.begin, step.query, [&] { return step.strip(work_, job); });
      } else {
        const int64_t strip = Plain ? 0 : strip_of(work_, job) + warp_;
#pragma unroll 1
        for (int i = 0, key = job.keys.begin; i < steps; ++i, key += Memory::kColumns)
          take(job, i > 0, job.first_row, key, [&] { return strip; });
      }
      shared_.job_pipeline.consumer_release_alone(jobs);
      wgmma_wait();
      pin();
      if (steps > 0) release_last_step();
      write(job);
    }
  }

 private:
  __device__ __forceinline__ void pin() {
    if constexpr (kHasGradScores) fence_operand(of_first_);
    if constexpr (Wants & kGradV) fence_operand(of_second_);
  }

  /// What the products that it left running have read.
  __device__ __forceinline__ void release_last_step() {
    if (kHasGradScores) shared_.first_pipeline.consumer_release_alone(step_ - 1);
    if (Wants & kGradV) shared_.second_pipeline.consumer_release(step_ - 1);
  }

  /// A note overrules `column`, since the mask may have hidden some steps.
  template <class Strip>
  __device__ __forceinline__ void take(const Job& job, bool follows, int first_row, int& column,
                                       const Strip& strip) {
    const int stage = step_ % Memory::kFirstStages, rows = warp_ / 4 * kWarpgroupRows;
    auto& second = shared_.second[step_ % Memory::kSecondStages];
    ScoreGradients<T, Plain, kKeysDown, Memory::kStrips, kHasGradScores> scores;
    shared_.first_pipeline.consumer_wait(step_);
    start_dots(scores.weights, shared_.own_first, rows, shared_.first[stage]);
    // This frees the registers of the last step's operands.
    wgmma_wait<1>();
    if (follows) release_last_step();
    if constexpr (kHasGradScores) {
      shared_.second_pipeline.consumer_wait(step_);
      start_dots(scores.grads, shared_.own_second, rows, second);
    }

    const StepNote& note = shared_.notes[stage];
    if (!Plain) column = note.column;
    const Corner at{job.band,
                    job.diagonal,
                    first_row + warp_ * kTile,
                    column,
                    shared_.facts + (kKeysDown ? stage * Memory::kStrips : warp_),
                    work_.secrets + strip()};
    // With the scores' gradients, this wait is over. Its branch keeps the next one from moving up.
    scores.run(work_, at, note, [&] { shared_.second_pipeline.consumer_wait(step_); });
    if (!(Wants & kGradV)) shared_.second_pipeline.consumer_release(step_);
    if constexpr (kHasGradScores) {
      start_weighted(of_first_, scores.grad_scores, shared_.first[stage]);
    } else {
      shared_.first_pipeline.consumer_release_alone(step_);
    }
    if constexpr (Wants & kGradV) start_weighted(of_second_, scores.rounded_weights, second);
    ++step_;
  }

  __device__ __forceinline__ void write(const Job& job) {
    const int first = warp_ * kTile;
    const RowLayout layout = RowLayout::whole_pieces(work_.size);
    if constexpr (Wants & kGradK)
      write_key_gradients<T>(work_, job, false, first, 0, of_first_, layout);
    if constexpr (Wants & kGradV) {
      write_key_gradients<T>(work_, job, true, first, 0, of_second_,
                             RowLayout::whole_pieces(work_.value_size));
    }
    if constexpr (Wants == kGradQ) {
      const auto row_of = [&](int row) {
        const int step = job.query_origin + job.first_row + row;
        return row < job.rows ? work_.grad_q.at<T>(job.row, step, job.head, 0) : nullptr;
      };
      scale_rows(of_first_, {work_.scoring.scale, work_.scoring.scale});
      write_rows<T>({row_of(first + tile_row(0)), row_of(first + tile_row(2))}, 0, layout,
                    of_first_);
    }
  }

  const Work& work_;
  Memory& shared_;
  const int warp_;
  uint32_t step_ = 0;
  Accumulator of_first_[Size / kTile], of_second_[kValueSize<Size> / kTile];
};

#endif

template <class T, int Size, bool Plain, int Wants>
__global__ void __launch_bounds__(kHopperThreads, 1)
    differentiate_wide_heads(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Size, Plain, Wants>>();
  if (threadIdx.x == 0) {
    shared.job_pipeline.prepare(1, kConsumerThreads);
    shared.first_pipeline.prepare(1, kConsumerThreads);
    shared.second_pipeline.prepare(1, kConsumerWarps);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    deallocate_registers<40>();
    if (warp == 0 && elect_one()) Producer<T, Size, Plain, Wants>(work, shared).run();
  } else {
    allocate_registers<232>();
    Consumer<T, Size, Plain, Wants>(work, shared, warp - 4).run();
  }
#endif
}

/// Packs the mask once, for launches whose tiles are alike.
template <class T, int Size, bool Plain, int First, int... Others>
void find(const Gradients& pass, const Context& context, Workspace& workspace) {
  using Memory = Shared<T, Size, Plain, First>;
  constexpr bool kKeysDown = Memory::kKeysDown;
  const MaskTiles masks(pass, {Memory::kColumns, kKeysDown}, context, workspace);
  if (workspace.counting()) return;
  const Work work{{pass, masks, kKeysDown ? Memory::kColumns : kJobRows,
                   kKeysDown ? kJobRows : Memory::kColumns},
                  {pass, {kJobRows, 1, 1}},
                  Divisor(1)};
  const uint32_t jobs = kKeysDown ? pass.schedule.jobs() : work.query_jobs.most();
  const auto start = [&]<int Wants>() {
    launch(context, differentiate_wide_heads<T, Size, Plain, Wants>,
           {lesser<int64_t>(jobs, multiprocessor_count()), kHopperThreads,
            sizeof(Shared<T, Size, Plain, Wants>)},
           work);
  };
  start.template operator()<First>();
  (start.template operator()<Others>(), ...);
}

}  // namespace wide

template <class T, int Size, bool Plain>
void wide_backward_on_hopper(const Backward& backward, const Context& context,
                             Workspace& workspace) {
  using namespace wide;
  const Gradients pass(backward, {kJobRows, kJobRows, Size, kValueSize<Size>, QuerySums::none},
                       context, workspace);
  find<T, Size, Plain, kGradQ>(pass, context, workspace);
  if constexpr (Size == 256) {
    find<T, Size, Plain, kGradK, kGradV>(pass, context, workspace);
  } else {
    find<T, Size, Plain, kGradK | kGradV>(pass, context, workspace);
  }
  if (!workspace.counting()) pass.finish(context);
}

}  // namespace polykern::attention
