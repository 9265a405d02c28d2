// FlashAttention-3's backward pass, as a persistent kernel. A block draws gradients.cuh's jobs, of
// 128 keys, and one producer thread loads them by TMA. Two consumer warpgroups take 64 keys each,
// and find P and dS transposed, so that those feed dv and dk from registers. dS also goes through
// shared memory, for each warpgroup to find half of dq, which one more thread for each adds to the
// accumulators in global memory.
#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/gradients.cuh"
#include "ops/attention/sm90/tokens.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kKeys = kConsumerWarpgroups * kWarpgroupRows;
template <int Size>
constexpr int kQueries = kConsumerWarpgroups * kWarpgroupRows * kPanelColumns / Size;
constexpr int kWarpgroupTiles = kWarpgroupRows / kTile;

struct Work : Gradients {
  TokenMap q_map, k_map, v_map, grad_out_map;
};

/// A warpgroup's 64 x 64 of dq on its way out.
struct Parcel {
  StoredAccumulator acc[kWarpgroupTiles][kWarpgroupTiles];
  StoredAccumulator* to;  ///< Null ends the work.
  int* semaphores;
  int turn;
  Pipeline<1> pipeline;
};

template <class T, int Size>
struct Shared {
  Panels<T, kKeys, Size> k, v;
  Panels<T, kQueries<Size>, Size> q[2], grad_out[2];
  Panels<T, kKeys, kQueries<Size>> grad_scores[2];
  Parcel parcels[kConsumerWarpgroups];
  QueryFacts facts[2][kQueries<Size> / kTile];
  KeyJob jobs[2];
  Pipeline<1> key_pipeline;
  Pipeline<2> query_pipeline;
};

#if POLYKERN_HOPPER

template <class T, int Size>
__device__ __forceinline__ void produce(const Work& work, Shared<T, Size>& shared) {
  uint32_t jobs = 0, steps = 0;
  for (uint32_t number; (number = atomicAdd(work.drawn, 1)) < work.schedule.jobs();) {
    const KeyJob job(work, number);
    if (job.steps < 0) continue;
    Step step(job);
    const auto start_queries = [&] {
      uint64_t& full = shared.query_pipeline.full_barrier(steps);
      const TokenRun run{job.row, step.head, job.query_origin + step.query,
                         job.band.queries - step.query};
      shared.query_pipeline.producer_acquire(steps);
      arrive_expect_tx(full, 2 * sizeof shared.q[0] + sizeof shared.facts[0]);
      start_tokens(shared.q[steps % 2], work.q_map, run, full);
      start_tokens(shared.grad_out[steps % 2], work.grad_out_map, run, full);
      start_counted_copy(shared.facts[steps % 2], work.facts + step.strip(work, job),
                         sizeof shared.facts[0], full);
      ++steps, step.advance(job, kQueries<Size>);
    };
    // There is room for queries a step before there is for keys.
    if (job.steps > 0) start_queries();
    uint64_t& full = shared.key_pipeline.full_barrier(jobs);
    const TokenRun run{job.row, job.key_head, job.key_origin + job.keys.begin,
                       job.keys.end - job.keys.begin};
    shared.key_pipeline.producer_acquire(jobs);
    shared.jobs[jobs++ % 2] = job;
    arrive_expect_tx(full, 2 * sizeof shared.k);
    start_tokens(shared.k, work.k_map, run, full);
    start_tokens(shared.v, work.v_map, run, full);
    for (int i = 1; i < job.steps; ++i) start_queries();
  }
  shared.key_pipeline.producer_acquire(jobs);
  shared.jobs[jobs % 2].steps = -1;
  arrive(shared.key_pipeline.full_barrier(jobs));
}

template <int Size>
__device__ __forceinline__ void deliver(const Work& work, Parcel& parcel) {
  for (uint32_t count = 0; parcel.pipeline.consumer_wait(count), parcel.to; ++count) {
    int* semaphores = parcel.semaphores;
    if (work.deterministic) wait_for_count(semaphores, parcel.turn), wait_for_bulk_writes();
    for (int i = 0; i < kWarpgroupTiles; ++i)
      start_bulk_add(parcel.to[i * Size / kTile].values, parcel.acc[i], sizeof parcel.acc[i]);
    wait_for_bulk_reads();
    parcel.pipeline.consumer_release_alone(count);
    if (work.deterministic) wait_for_bulk_writes(), raise_count(semaphores);
  }
  wait_for_bulk_writes();
}

template <class T, int Size>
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
      const KeyJob& job = shared_.jobs[jobs % 2];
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
  __device__ __forceinline__ void take(const KeyJob& job, const Step& step,
                                       Accumulator (&grad_k)[Size / kTile],
                                       Accumulator (&grad_v)[Size / kTile]) {
    const int stage = step_ % 2;
    const QueryFacts* facts = shared_.facts[stage];
    Accumulator weights[kStrips], grads[kStrips];
    shared_.query_pipeline.consumer_wait(step_);
    start_dots(weights, shared_.k, warpgroup_ * kWarpgroupRows, shared_.q[stage]);
    start_dots(grads, shared_.v, warpgroup_ * kWarpgroupRows, shared_.grad_out[stage]);

    const int key = job.keys.begin + warp_ * kTile;
    const bool whole =
        job.band.sees_all({step.query, step.query + kQueries<Size>}, {key, key + kTile});
    const bool ordinary = are_ordinary<kStrips>(facts, whole);
    wgmma_wait<1>();
    fence_operand(weights);
    if (ordinary) {
#pragma unroll
      for (int j = 0; j < kStrips; ++j)
        find_ordinary_exponents(weights[j], facts[j], work_.scoring.scale * kLog2E);
    } else {
#pragma unroll
      for (int j = 0; j < kStrips; ++j) find_exponents(weights[j], facts[j], work_.scoring.scale);
      hide_queries(weights, job.band, key, step.query);
    }
#pragma unroll
    for (int j = 0; j < 8 * kStrips; ++j)
      weights[j / 8].x[j % 8] = fast_exp2(weights[j / 8].x[j % 8]);
    fence_operand(weights);

    Tile<T> rounded_weights[kStrips], grad_scores[kStrips];
    // This wait is long over. Its branch keeps the assembler from moving the next one upwards.
    shared_.query_pipeline.consumer_wait(step_);
    wgmma_wait();
    fence_operand(grads);
#pragma unroll
    for (int j = 0; j < kStrips; ++j) {
      const Accumulator pull = across(facts[j].pull);
#pragma unroll
      for (int i = 0; i < 8; ++i) grads[j].x[i] = (grads[j].x[i] - pull.x[i]) * weights[j].x[i];
      rounded_weights[j] = Tile<T>::of(weights[j]);
      grad_scores[j] = Tile<T>::of(grads[j]);
    }
    start_weighted(grad_v, rounded_weights, shared_.grad_out[stage]);

    auto& shared_grads = shared_.grad_scores[stage];
#pragma unroll
    for (int j = 0; j < kStrips; ++j) shared_grads.store(grad_scores[j], warp_ * kTile, j * kTile);
    fence_async_proxy();
    named_barrier_sync(1, kConsumerWarpgroups * kWarpgroupThreads);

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
      const int64_t strip = step.strip(work_, job);
      parcel_.to = work_.grad_q_acc + (strip + query_panel * kWarpgroupTiles) * (Size / kTile) +
                   channel_panel * kWarpgroupTiles;
      parcel_.semaphores = work_.semaphores + strip + warpgroup_;
      parcel_.turn = job.turn(step.query, kKeys);
    }
    wgmma_wait<1>();
    fence_operand(grad_q), fence_operand(grad_v), fence_operand(rounded_weights);
#pragma unroll
    for (int j = 0; j < kWarpgroupTiles; ++j) parcel_.acc[warp_ % 4][j].store(grad_q[j]);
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

template <class T, int Size>
__global__ void __launch_bounds__(kHopperThreads, 1)
    differentiate_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Size>>();
  if (threadIdx.x == 0) {
    shared.key_pipeline.prepare(1, kConsumerWarpgroups * kWarpgroupThreads);
    shared.query_pipeline.prepare(1, kConsumerWarpgroups * kWarpgroupThreads);
    for (Parcel& parcel : shared.parcels) parcel.pipeline.prepare(kWarpgroupThreads, 1);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    deallocate_registers<40>();
    if (warp == 0 && elect_one()) produce(work, shared);
    if (warp >= 2 && elect_one()) deliver<Size>(work, shared.parcels[warp - 2]);
  } else {
    allocate_registers<232>();
    Consumer<T, Size>(work, shared, warp - 4).run();
  }
#endif
}

template <class T, int Size>
void run(const Backward& backward, const Context& context, Workspace& workspace) {
  const Gradients pass(backward, {kQueries<Size>, kKeys, Size, Size}, context, workspace);
  if (workspace.counting()) return;
  const Work work{pass,
                  {pass.q, pass.size, kQueries<Size>},
                  {pass.k, pass.size, kKeys},
                  {pass.v, pass.value_size, kKeys},
                  {pass.grad_out, pass.value_size, kQueries<Size>}};
  const int blocks = lesser<uint32_t>(pass.schedule.jobs(), multiprocessor_count());
  launch(context, differentiate_on_hopper<T, Size>,
         {blocks, kHopperThreads, sizeof(Shared<T, Size>)}, work);
  pass.finish(context);
}

}  // namespace

void run_hopper(const Backward& pass, const Context& context, Workspace& workspace) {
  with_hopper_sizes(pass, [&]<class T, int Size>() { run<T, Size>(pass, context, workspace); });
}

}  // namespace polykern::attention
