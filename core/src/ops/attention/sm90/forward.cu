// FlashAttention-3's forward pass, as a persistent kernel. A block draws jobs from a counter: 128
// queries of one head. One producer thread loads them by TMA, and two consumer warpgroups take 64
// queries each, in ping-pong on the tensor cores. A warpgroup starts a tile's Q K^T together with
// the P V of the tile before, even that of the job before, and runs the online softmax meanwhile.
#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/gpu/softmax.cuh"
#include "ops/attention/sm90/tokens.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kQueries = kConsumerWarpgroups * kWarpgroupRows, kKeys = 128;

struct Work : Forward {
  Schedule schedule;
  float score_scale, to_log2;
  uint32_t* drawn;
  TokenMap q_map, k_map, v_map;
};

struct Job {
  Band band;
  int row, head, origin, first_query, first_key;
  int tiles;  ///< 0 ends the block's work.
};

template <class T, int Size>
struct Shared {
  static constexpr int kStages = Size == 64 ? 4 : 2;
  Panels<T, kQueries, Size> q[2];
  Panels<T, kKeys, Size> k[kStages], v[kStages];
  Job jobs[2];
  Pipeline<2> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;
};

#if POLYKERN_HOPPER

template <class T, int Size>
__device__ __forceinline__ void produce(const Work& work, Shared<T, Size>& shared) {
  constexpr int kStages = Shared<T, Size>::kStages;
  uint32_t jobs = 0, tiles = 0;
  const auto start = [&](auto& pipeline, auto& stages, const TokenMap& map, uint32_t tile,
                         LocatedRun run) {
    pipeline.producer_acquire(tile);
    arrive_expect_tx(pipeline.full_barrier(tile), sizeof stages[0]);
    start_tokens(stages[tile % kStages], map, run, pipeline.full_barrier(tile));
  };
  // Values are used a step after their keys, so they are asked for a step later.
  LocatedRun values;
  const auto start_values = [&] {
    if (tiles) start(shared.v_pipeline, shared.v, work.v_map, tiles - 1, values);
  };

  for (uint32_t next = blockIdx.x; next < work.schedule.jobs();) {
    const Schedule::Job drawn = work.schedule.job(next);
    next = gridDim.x + atomicAdd(work.drawn, 1);
    const Place at = work.place(drawn.sequence);
    if (drawn.tile < 0 || drawn.tile * kQueries >= at.queries) continue;
    const Band band(work, at);
    const int first_query = drawn.tile * kQueries, row = at.row, origin = at.first_query;
    Range keys = band.keys_of(first_query, lesser(first_query + kQueries, band.queries) - 1);
    // Queries that see nothing take one tile of zeros, all of it hidden.
    if (keys.begin >= keys.end) keys = {};
    const int count = greater((keys.end - keys.begin + kKeys - 1) / kKeys, 1);

    shared.q_pipeline.producer_acquire(jobs);
    shared.jobs[jobs % 2] = {band, row, drawn.head, origin, first_query, keys.begin, count};
    arrive_expect_tx(shared.q_pipeline.full_barrier(jobs), sizeof shared.q[0]);
    start_tokens(shared.q[jobs % 2], work.q_map,
                 TokenRun{row, drawn.head, origin + first_query, band.queries - first_query},
                 shared.q_pipeline.full_barrier(jobs));
    ++jobs;
    const TokenRun run{row, drawn.head / int(work.group), int(at.first_key) + keys.begin,
                       keys.end - keys.begin};
    // This one thread paces short jobs, so it finds each run's place once.
    LocatedRun k(work.k_map, run), v(work.v_map, run);
    for (int i = 0; i < count; ++i, ++tiles, k.skip(work.k_map, kKeys), v.skip(work.v_map, kKeys)) {
      start(shared.k_pipeline, shared.k, work.k_map, tiles, k);
      start_values();
      values = v;
    }
  }
  start_values();
  shared.q_pipeline.producer_acquire(jobs);
  shared.jobs[jobs % 2].tiles = 0;
  arrive(shared.q_pipeline.full_barrier(jobs));
}

template <class T, int Size>
class Consumer {
  static constexpr int kStages = Shared<T, Size>::kStages;

 public:
  __device__ __forceinline__ Consumer(const Work& work, Shared<T, Size>& shared, int warp)
      : work_(work), shared_(shared), warp_(warp), warpgroup_(warp / 4) {}

  __device__ __forceinline__ void run() {
    if (!open_job()) return;
    if (warpgroup_ == 1) pass_turn();
    start_scores();
    wgmma_wait();
    online_softmax();
    round_weights();
    clear_out();
    while (true) {
      sync_wave();
      ++tile_, first_key_ += kKeys;
      const bool opens = ballot(--tiles_left_ == 0);
      if (opens && (++job_, !open_job())) break;

      wait_for_turn();
      start_scores();
      start_values();
      pass_turn();
      const Softmax closed = softmax_;
      if (opens) softmax_ = {};
      wgmma_wait<1>();
      online_softmax();
      // This wait is long over. Its branch keeps the assembler from moving the next one upwards.
      shared_.v_pipeline.consumer_wait(tile_ - 1);
      finish_values();
      round_weights();
      if (opens) {
        close_job(closed);
        clear_out();
      } else {
        scale_rows(out_, rescale_);
      }
    }
    start_values();
    finish_values();
    close_job(softmax_);
    if (warpgroup_ == 0) wait_for_turn();
  }

 private:
  __device__ __forceinline__ void wait_for_turn() {
    named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void pass_turn() {
    named_barrier_arrive(2 - warpgroup_, 2 * kWarpgroupThreads);
  }

  __device__ __forceinline__ bool open_job() {
    shared_.q_pipeline.consumer_wait(job_);
    const Job& job = shared_.jobs[job_ % 2];
    tiles_left_ = job.tiles;
    first_key_ = job.first_key;
    const int query = job.first_query + warp_ * kTile;
    seen_by_all_ = job.band.keys_of(query + kTile - 1, query);
#pragma unroll
    for (int i = 0; i < Size / kTile; ++i)
      q_[i] = shared_.q[job_ % 2].load(warp_ * kTile, i * kTile);
    return ballot(tiles_left_ > 0);
  }

  __device__ __forceinline__ void start_scores() {
    shared_.k_pipeline.consumer_wait(tile_);
    start_dots(scores_, q_, shared_.k[tile_ % kStages]);
  }

  __device__ __forceinline__ void online_softmax() {
    fence_operand(scores_);
    shared_.k_pipeline.consumer_release(tile_);
    if (ballot(first_key_ < seen_by_all_.begin || first_key_ + kKeys > seen_by_all_.end)) {
      const Job& job = shared_.jobs[job_ % 2];
      const int query = job.first_query + warp_ * kTile + tile_row(0);
      hide(scores_, first_key_,
           {job.band.keys_of(query, query), job.band.keys_of(query + 8, query + 8)});
    }
    softmax_.update<false>(scores_, work_.to_log2, rescale_);
    fence_operand(scores_);
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / kTile; ++i) weights_[i] = Tile<T>::of(scores_[i]);
  }

  __device__ __forceinline__ void start_values() {
    shared_.v_pipeline.consumer_wait(tile_ - 1);
    start_weighted(out_, weights_, shared_.v[(tile_ - 1) % kStages]);
  }

  __device__ __forceinline__ void finish_values() {
    wgmma_wait();
    fence_operand(out_), fence_operand(weights_);
    shared_.v_pipeline.consumer_release(tile_ - 1);
  }

  __device__ __forceinline__ void clear_out() {
#pragma unroll
    for (int i = 0; i < Size / kTile; ++i) out_[i] = {};
  }

  /// Writes the results of the job before the open one, by way of this warp's rows of its q.
  __device__ __forceinline__ void close_job(const Softmax& softmax) {
    const Job& job = shared_.jobs[(job_ - 1) % 2];
    const RowTotal totals[] = {softmax.finish(0, work_.score_scale),
                               softmax.finish(1, work_.score_scale)};
    scale_rows(out_, {totals[0].inverse(), totals[1].inverse()});
    const int first = job.first_query + warp_ * kTile, count = job.band.queries - first;
    shared_.q[(job_ - 1) % 2].write_through(
        warp_ * kTile, out_, work_.out.at<T>(job.row, job.origin + first, job.head, 0),
        work_.out.strides[1], count, work_.value_size);
    const int own = tile_row(tile_lane() % 2 * 2);
    const RowTotal total = tile_lane() % 2 ? totals[1] : totals[0];
    if (tile_lane() % 4 < 2 && own < count)
      total.write(work_, job.row, job.head, job.origin + first + own);
    sync_wave();
    shared_.q_pipeline.consumer_release_alone(job_ - 1);
  }

  const Work& work_;
  Shared<T, Size>& shared_;
  const int warp_, warpgroup_;
  uint32_t job_ = 0, tile_ = 0;
  int tiles_left_, first_key_;
  Range seen_by_all_;
  Softmax softmax_;
  float rescale_[2];
  Accumulator scores_[kKeys / kTile], out_[Size / kTile];
  Tile<T> weights_[kKeys / kTile], q_[Size / kTile];
};

#endif

template <class T, int Size>
__global__ void __launch_bounds__(kHopperThreads, 1)
    attend_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Size>>();
  if (threadIdx.x == 0) {
    shared.q_pipeline.prepare(1, kConsumerWarpgroups * kWarpgroupThreads);
    shared.k_pipeline.prepare(1, kConsumerWarps);
    shared.v_pipeline.prepare(1, kConsumerWarps);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    deallocate_registers<40>();
    if (warp == 0 && elect_one()) produce(work, shared);
  } else {
    allocate_registers<232>();
    Consumer<T, Size>(work, shared, warp - 4).run();
  }
#endif
}

template <class T, int Size>
void run(const Work& work, const Context& context) {
  const int blocks = lesser<uint32_t>(work.schedule.jobs(), multiprocessor_count());
  launch(context, attend_on_hopper<T, Size>, {blocks, kHopperThreads, sizeof(Shared<T, Size>)},
         work);
}

}  // namespace

void run_hopper(const Forward& pass, const Context& context, Workspace& workspace) {
  uint32_t* drawn = workspace.take<uint32_t>(1);
  if (workspace.counting()) return;
  const int64_t section =
      pass.group * heads_in_cache(pass.key_sequences, 2 * (pass.size + pass.value_size));
  const float score_scale = pass.scale;
  const Work work{
      pass,
      {{pass.query_sequences, kQueries}, pass.heads, section, 2 * multiprocessor_count(), true},
      score_scale,
      score_scale * kLog2E,
      drawn,
      {pass.q, pass.size, kQueries},
      {pass.k, pass.size, kKeys},
      {pass.v, pass.value_size, kKeys}};
  prepare_forward(pass, context);
  check_rows(pass, context);
  fill_bytes(context, drawn, 0, sizeof *drawn);
  with_hopper_sizes(pass, [&]<class T, int Size>() { run<T, Size>(work, context); });
}

}  // namespace polykern::attention
