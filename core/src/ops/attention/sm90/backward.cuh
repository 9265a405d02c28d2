// FlashAttention-3's backward pass, as a persistent kernel. A block draws gradients.cuh's jobs, of
// 128 keys, and one producer thread loads them by TMA. Two consumer warpgroups take 64 keys each,
// and find P and dS transposed, so that those feed dv and dk from registers. dS also goes through
// shared memory, for each warpgroup to find half of dq, which one more thread for each adds to the
// accumulators in global memory.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/attention/sm90/score_gradients.cuh"

namespace polykern::attention {
namespace narrow {

using namespace gpu;
using namespace gpu::hopper;

using Work = HopperGradients;

constexpr int kKeys = kJobRows;
template <int Size>
constexpr int kQueries = Size == kPanelColumns ? 128 : 64;
constexpr int kWarpgroupTiles = kWarpgroupRows / kTile;

/// A warpgroup's 64 x 64 of dq on its way out.
struct Parcel {
  alignas(16) float acc[kWarpgroupTiles][kWarpgroupRows * kTile];  ///< As `RowSums`.
  float* to;                                                       ///< Null ends the work.
  int* semaphores;
  int turn, rows, tiles;
  Pipeline<1> pipeline;
};

template <class T, int Size>
struct Shared {
  Panels<T, kKeys, Size> k, v;
  Panels<T, kQueries<Size>, Size> q[2], grad_out[2];
  Panels<T, kKeys, kQueries<Size>> grad_scores[2];
  Parcel parcels[kConsumerWarpgroups];
  QueryFacts facts[2][kQueries<Size> / kTile];
  QuerySecrets secrets[2][kQueries<Size> / kTile];
  StepNote notes[2];
  KeyJob jobs[4];  ///< The producer works in one before the consumers have left the last two.
  Pipeline<1> key_pipeline;
  Pipeline<2> query_pipeline;
};

#if POLYKERN_HOPPER

template <bool Plain, class T, int Size>
__device__ __forceinline__ void produce(const Work& work, Shared<T, Size>& shared) {
  uint32_t jobs = 0, steps = 0;
  for (uint32_t number; (number = atomicAdd(work.drawn, 1)) < work.schedule.jobs();) {
    KeyJob& job = shared.jobs[jobs % 4] = KeyJob(work, number, kQueries<Size>);
    if (job.steps < 0) continue;
    // In a fixed order, each tile of keys must take its turn.
    QueryWalk<kQueries<Size>, Plain> walk(work, job, !work.deterministic);
    const auto start_queries = [&] {
      walk.skip();
      const int stage = steps % 2,
                secret_bytes = !Plain && work.scoring.drops ? sizeof shared.secrets[0] : 0;
      const int64_t strip = walk.step.strip(work, job);
      const StepNote note = Plain ? StepNote{} : walk.note(work, job);
      uint64_t& full = shared.query_pipeline.full_barrier(steps);
      shared.query_pipeline.producer_acquire(steps);
      if (!Plain) post_note(shared.notes[stage], work.masks, note);
      arrive_expect_tx(full, 2 * sizeof shared.q[0] + sizeof shared.facts[0] + secret_bytes);
      start_tokens(shared.q[stage], work.q_map, walk.run(job), full);
      start_tokens(shared.grad_out[stage], work.grad_out_map, walk.run(job), full);
      start_counted_copy(shared.facts[stage], work.facts + strip, sizeof shared.facts[0], full);
      if (secret_bytes)
        start_counted_copy(shared.secrets[stage], work.secrets + strip, secret_bytes, full);
      ++steps, walk.step.advance(job, kQueries<Size>);
    };
    // There is room for queries a step before there is for keys.
    if (job.steps > 0) start_queries();
    uint64_t& full = shared.key_pipeline.full_barrier(jobs);
    const TokenRun run{job.row, job.key_head, job.key_origin + job.keys.begin,
                       job.keys.end - job.keys.begin};
    prefetch_tokens(shared.k, work.k_map, run), prefetch_tokens(shared.v, work.v_map, run);
    shared.key_pipeline.producer_acquire(jobs);
    ++jobs;
    arrive_expect_tx(full, 2 * sizeof shared.k);
    start_tokens(shared.k, work.k_map, run, full);
    start_tokens(shared.v, work.v_map, run, full);
    for (int i = 1; i < job.steps; ++i) start_queries();
  }
  shared.key_pipeline.producer_acquire(jobs);
  shared.jobs[jobs % 4].steps = -1;
  arrive(shared.key_pipeline.full_barrier(jobs));
}

__device__ __forceinline__ void deliver(const Work& work, Parcel& parcel) {
  for (uint32_t count = 0; parcel.pipeline.consumer_wait(count), parcel.to; ++count) {
    int* semaphores = parcel.semaphores;
    if (work.deterministic) wait_for_count(semaphores, parcel.turn), wait_for_bulk_writes();
    float* const to = parcel.to;
    const int bytes = parcel.rows * kTile * sizeof(float), tiles = bytes > 0 ? parcel.tiles : 0;
    const bool is_first = work.deterministic && parcel.turn == 0;
    for (int i = 0; i < tiles; ++i) {
      float* const plane = to + i * kTile * work.grad_q_acc.rows;
      is_first ? start_bulk_store(plane, parcel.acc[i], bytes)
               : start_bulk_add(plane, parcel.acc[i], bytes);
    }
    wait_for_bulk_reads();
    parcel.pipeline.consumer_release_alone(count);
    if (work.deterministic) wait_for_bulk_writes(), raise_count(semaphores);
  }
  wait_for_bulk_writes();
}

template <class T, int Size, bool Plain>
class Consumer {
  static constexpr int kStrips = kQueries<Size> / kTile;

 public:
  __device__ __forceinline__ Consumer(const Work& work, Shared<T, Size>& shared, int warp)
      : work_(work),
        shared_(shared),
        parcel_(shared.parcels[warp / 4]),
        warp_(warp),
        warpgroup_(warp / 4) {}

  __device__ __forceinline__ void run() {
    for (uint32_t jobs = 0;; ++jobs) {
      shared_.key_pipeline.consumer_wait(jobs);
      const KeyJob& job = shared_.jobs[jobs % 4];
      int left = shuffle(job.steps, 0);
      if (left < 0) break;
      Accumulator grad_k[Size / kTile] = {}, grad_v[Size / kTile] = {};
      for (Step step(job); left > 0; --left, ++step_, step.advance(job, kQueries<Size>))
        take(job, step, grad_k, grad_v);
      shared_.key_pipeline.consumer_release_alone(jobs);
      write_key_gradients<T>(work_, job, false, warp_ * kTile, 0, grad_k,
                             RowLayout::whole_pieces(work_.size));
      write_key_gradients<T>(work_, job, true, warp_ * kTile, 0, grad_v,
                             RowLayout::whole_pieces(work_.value_size));
    }
    parcel_.pipeline.producer_acquire(step_);
    if (threadIdx.x % kWarpgroupThreads == 0) parcel_.to = nullptr;
    arrive(parcel_.pipeline.full_barrier(step_));
  }

 private:
  __device__ __forceinline__ void take(const KeyJob& job, Step& step,
                                       Accumulator (&grad_k)[Size / kTile],
                                       Accumulator (&grad_v)[Size / kTile]) {
    const int stage = step_ % 2;
    ScoreGradients<T, Plain, true, kStrips> scores;
    auto& [weights, grads, rounded_weights, grad_scores] = scores;
    shared_.query_pipeline.consumer_wait(step_);
    start_dots(weights, shared_.k, warpgroup_ * kWarpgroupRows, shared_.q[stage]);
    start_dots(grads, shared_.v, warpgroup_ * kWarpgroupRows, shared_.grad_out[stage]);

    const StepNote& note = shared_.notes[stage];
    if (!Plain) step.query = note.column;
    const Corner at{job.band,   job.diagonal,         job.keys.begin + warp_ * kTile,
                    step.query, shared_.facts[stage], shared_.secrets[stage]};
    // This wait is long over. Its branch keeps the assembler from moving the next one upwards.
    scores.run(work_, at, note, [&] { shared_.query_pipeline.consumer_wait(step_); });
    start_weighted(grad_v, rounded_weights, shared_.grad_out[stage]);

    auto& shared_grads = shared_.grad_scores[stage];
#pragma unroll
    for (int j = 0; j < kStrips; ++j) shared_grads.store(grad_scores[j], warp_ * kTile, j * kTile);
    fence_async_proxy();
    named_barrier_sync(1, kConsumerThreads);

    // The warpgroups divide the queries if the head is one panel wide, and else the channels.
    const int query_panel = Size == kPanelColumns ? warpgroup_ : 0,
              channel_panel = warpgroup_ - query_panel;
    const auto a = shared_grads.mn_major(query_panel), b = shared_.k.mn_major(channel_panel);
    Accumulator grad_q[kWarpgroupTiles];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / kTile; ++i)
      wgmma<T, kWarpgroupTiles>(grad_q, a + shared_grads.mn_major_offset(i),
                                b + shared_.k.mn_major_offset(i), i > 0);
    wgmma_commit();
    start_weighted(grad_k, grad_scores, shared_.q[stage]);

    parcel_.pipeline.producer_acquire(step_);
    if (threadIdx.x % kWarpgroupThreads == 0) {
      const int query = step.query + query_panel * kWarpgroupRows,
                tile = channel_panel * kWarpgroupTiles;
      parcel_.to = work_.grad_q_acc.at(step.head * work_.query_tiles + tile,
                                       work_.token_at(job.row, job.query_origin + query));
      parcel_.rows = lesser(job.band.queries - query, +kWarpgroupRows);
      parcel_.tiles = lesser(work_.query_tiles - tile, +kWarpgroupTiles);
      parcel_.semaphores = work_.semaphores + step.strip(work_, job) + warpgroup_;
      parcel_.turn = job.turn(step.query, kKeys);
    }
    wgmma_wait<1>();
    fence_operand(grad_q), fence_operand(grad_v), fence_operand(rounded_weights);
#pragma unroll
    for (int j = 0; j < kWarpgroupTiles; ++j)
      RowSums{parcel_.acc[0], kWarpgroupRows}.store(j, warp_ % 4 * kTile, kTile, grad_q[j]);
    fence_async_proxy();
    arrive(parcel_.pipeline.full_barrier(step_));

    wgmma_wait();
    fence_operand(grad_k), fence_operand(grad_scores);
    shared_.query_pipeline.consumer_release_alone(step_);
  }

  const Work& work_;
  Shared<T, Size>& shared_;
  Parcel& parcel_;
  const int warp_, warpgroup_;
  uint32_t step_ = 0;
};

#endif

template <class T, int Size, bool Plain>
__global__ void __launch_bounds__(kHopperThreads, 1)
    differentiate_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Size>>();
  if (threadIdx.x == 0) {
    shared.key_pipeline.prepare(1, kConsumerThreads);
    shared.query_pipeline.prepare(1, kConsumerThreads);
    for (Parcel& parcel : shared.parcels) parcel.pipeline.prepare(kWarpgroupThreads, 1);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    deallocate_registers<40>();
    if (warp == 0 && elect_one()) produce<Plain>(work, shared);
    if (warp >= 2 && elect_one()) deliver(work, shared.parcels[warp - 2]);
  } else {
    allocate_registers<232>();
    Consumer<T, Size, Plain>(work, shared, warp - 4).run();
  }
#endif
}

}  // namespace narrow

template <class T, int Size, bool Plain>
void backward_on_hopper(const Backward& given, const Context& context, Workspace& workspace) {
  using namespace narrow;
  // With few tiles of keys, waiting for a turn costs less than zeroing the sums.
  Backward backward = given;
  backward.deterministic |= given.key_sequences.length <= 8 * kKeys && !given.mask;
  const QuerySums sums = backward.deterministic ? QuerySums::stored_first : QuerySums::added;
  const Gradients pass(backward, {kQueries<Size>, kKeys, Size, Size, sums}, context, workspace);
  const MaskTiles masks(pass, {kQueries<Size>, true}, context, workspace);
  if (workspace.counting()) return;
  const int blocks = lesser<uint32_t>(pass.schedule.jobs(), multiprocessor_count());
  launch(context, differentiate_on_hopper<T, Size, Plain>,
         {blocks, kHopperThreads, sizeof(Shared<T, Size>)}, {pass, masks, kQueries<Size>, kKeys});
  pass.finish(context);
}

}  // namespace polykern::attention
