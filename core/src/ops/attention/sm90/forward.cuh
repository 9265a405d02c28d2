// FlashAttention-3's forward pass, as a persistent kernel. A block draws jobs of 128 rows from a
// counter. Two consumer warpgroups take 64 rows each, in ping-pong on the tensor cores. A warpgroup
// starts a tile's Q K^T together with the P V of the tile before, even that of the job before, and
// runs the online softmax meanwhile.
#pragma once

// For tiles of 80 keys.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <numeric>

#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/sm90/forward_producers.cuh"

namespace polykern::attention {
namespace forward {

#if POLYKERN_HOPPER

template <class T, int Size, bool Plain>
class Consumer {
  using Memory = Shared<T, Size, Plain>;
  static constexpr int kKeys = Memory::kKeys, kStages = Memory::kStages;

 public:
  __device__ __forceinline__ Consumer(const Work& work, Memory& shared, int warp)
      : work_(work), shared_(shared), warp_(warp), warpgroup_(warp / 4) {}

  __device__ __forceinline__ void run() {
    if (!open_job()) return;
    if (warpgroup_ == 1) pass_turn();
    start_scores();
    online_softmax<0>();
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
      online_softmax<1>();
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
    named_barrier_sync(1 + warpgroup_, kConsumerThreads);
  }
  __device__ __forceinline__ void pass_turn() {
    named_barrier_arrive(2 - warpgroup_, kConsumerThreads);
  }

  __device__ __forceinline__ const RowJob& job_at(uint32_t count) const {
    return shared_.jobs[count % Memory::kJobs];
  }
  /// Rows past the last one repeat it.
  __device__ __forceinline__ Pair pair(const RowJob& job, int row) const {
    return work_.pair(job, lesser(warp_ * kTile + row, job.rows - 1));
  }

  __device__ __forceinline__ bool open_job() {
    shared_.job_pipeline.consumer_wait(job_);
    const RowJob& job = job_at(job_);
    tiles_left_ = job.steps;
    if (!ballot(tiles_left_ > 0)) return false;
    first_key_ = job.keys.begin;
    seen_by_all_ = job.band.keys_of(pair(job, kTile - 1).query, pair(job, 0).query);
    if constexpr (!Plain) {
      diagonal_ = job.first_row + warp_ * kTile + tile_row(0) + job.diagonal;
#pragma unroll
      for (int half = 0; half < 2 && work_.scoring.drops; ++half) {
        const Pair own = pair(job, tile_row(2 * half));
        secrets_[half] = row_secret(work_.dropout_seed(), job.sequence, own.head, own.query);
      }
    }
    shared_.q_pipelines[warpgroup_].consumer_wait(job_);
    if constexpr (Memory::kQueriesInRegisters) {
#pragma unroll
      for (int i = 0; i < Size / kTile; ++i)
        q_[i] = shared_.q[warpgroup_].load(warp_ % 4 * kTile, i * kTile);
      release_queries();
    }
    return true;
  }

  __device__ __forceinline__ void release_queries() {
    shared_.q_pipelines[warpgroup_].consumer_release_alone(job_);
  }

  __device__ __forceinline__ void start_scores() {
    shared_.k_pipeline.consumer_wait(tile_);
    if constexpr (Memory::kQueriesInRegisters) {
      start_dots(scores_, q_, shared_.k[tile_ % kStages]);
    } else {
      start_dots(scores_, shared_.q[warpgroup_], 0, shared_.k[tile_ % kStages]);
    }
  }

  /// So many groups of products were started after the scores.
  template <int Later>
  __device__ __forceinline__ void finish_scores() {
    wgmma_wait<Later>();
    fence_operand(scores_);
    Plain ? shared_.k_pipeline.consumer_release(tile_)
          : shared_.k_pipeline.consumer_release_alone(tile_);
    if (!Memory::kQueriesInRegisters && tiles_left_ == 1) release_queries();
  }

  template <int Later>
  __device__ __forceinline__ void online_softmax() {
    if constexpr (Plain) {
      finish_scores<Later>();
    } else {
      const StepNote note = shared_.notes[tile_ % kStages];
      const StepOptions<T> options(work_, work_.scoring, work_.masks, note, diagonal_);
      first_key_ = note.column;
      finish_scores<Later>();
      options.template score<kKeys / kTile>(scores_, 0);
    }
    if (ballot(first_key_ < seen_by_all_.begin || first_key_ + kKeys > seen_by_all_.end)) {
      const RowJob& job = job_at(job_);
      const int upper = pair(job, tile_row(0)).query, lower = pair(job, tile_row(2)).query;
      hide(scores_, first_key_, {job.band.keys_of(upper, upper), job.band.keys_of(lower, lower)});
    }
    softmax_.update<false>(scores_, work_.to_log2, rescale_);
    // Or the compiler would put off the sums until after dropout, and copy the weights for them.
    if (!Plain) asm volatile("" : "+f"(softmax_.lane_total(0)), "+f"(softmax_.lane_total(1)));
    if (!Plain && work_.scoring.drops) {
      const int own = first_key_ + tile_column(0);
#pragma unroll
      for (int j = 0; j < kKeys / 2; ++j) {
        float& weight = scores_[j / 8].x[j % 8];
        if (work_.scoring.is_dropped(secrets_[half_of(j)], own + j / 4 * 8 + j % 2)) weight = 0;
      }
    }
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
    for (Accumulator& tile : out_) tile = {};
  }

  /// Writes the results of the job before the open one.
  __device__ __forceinline__ void close_job(const Softmax& softmax) {
    const RowJob& job = job_at(job_ - 1);
    const int first = warp_ * kTile, count = job.rows - first;
    if (!Plain && work_.scoring.drops) scale_rows(out_, {work_.scoring.boost, work_.scoring.boost});
    if (ballot(job.partial >= 0)) {
      work_.jobs.partials.keep(job.partial + first, count, softmax, work_.score_scale, out_);
    } else {
      write_results(job, softmax, first, count);
    }
    sync_wave();
    shared_.job_pipeline.consumer_release_alone(job_ - 1);
  }

  __device__ __forceinline__ void write_results(const RowJob& job, const Softmax& softmax,
                                                int first, int count) {
    RowTotal totals[] = {softmax.finish(0, work_.score_scale),
                         softmax.finish(1, work_.score_scale)};
    const auto close = [&](int half) {
      return totals[half].close(work_, work_.sinks ? pair(job, tile_row(2 * half)).head : 0);
    };
    scale_rows(out_, {close(0), close(1)});

    T* const corner = static_cast<T*>(job.out);
    const uint32_t first_row = job.first_row + first;
    const auto row_at = [&](int row) {
      uint32_t query = first_row + row;
      const uint32_t head = work_.per_query.split_off(query);
      return corner + query * work_.out.strides[1] + head * work_.out.strides[2];
    };
    if constexpr (Memory::kStagesResults) {
      shared_.results.write_through(first, out_, count, work_.value_size, row_at);
    } else {
      const auto row_of = [&](int row) { return row < count ? row_at(row) : nullptr; };
      write_rows<T>({row_of(tile_row(0)), row_of(tile_row(2))}, 0,
                    RowLayout::whole_pieces(work_.value_size), out_);
    }
    const int row = tile_row(tile_lane() % 2 * 2);
    const Pair own = work_.pair(job, first + row);
    const RowTotal total = tile_lane() % 2 ? totals[1] : totals[0];
    if (tile_lane() % 4 < 2 && row < count)
      total.write(work_, job.row, own.head, job.query_origin + own.query);
  }

  const Work& work_;
  Memory& shared_;
  const int warp_, warpgroup_;
  uint32_t job_ = 0, tile_ = 0;
  int tiles_left_, first_key_, diagonal_;
  Range seen_by_all_;
  Softmax softmax_;
  // For this lane's two rows.
  float rescale_[2];
  uint64_t secrets_[2] = {};
  Accumulator scores_[kKeys / kTile], out_[kValueSize<Size> / kTile];
  Tile<T> weights_[kKeys / kTile], q_[Size / kTile];
};

#endif

template <class T, int Size, bool Plain>
__global__ void __launch_bounds__(kHopperThreads, 1)
    attend_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Size, Plain>>();
  if (threadIdx.x == 0) {
    shared.job_pipeline.prepare(1, kConsumerThreads + 3 * kTileLanes);
    for (Pipeline<1>& pipeline : shared.q_pipelines)
      pipeline.prepare(work.per_query.value > 1 ? kTileLanes : 1, kWarpgroupThreads);
    shared.k_pipeline.prepare(1, Plain ? kConsumerWarps : kConsumerThreads);
    shared.v_pipeline.prepare(1, kConsumerWarps);
    mbarrier_init(shared.wants_job, 1);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    deallocate_registers<40>();
    if (warp == 0) produce_queries(work, shared);
    if (warp == 1) produce_keys<false>(work, shared);
    if (warp == 2) produce_keys<true>(work, shared);
  } else {
    allocate_registers<232>();
    Consumer<T, Size, Plain>(work, shared, warp - 4).run();
  }
#endif
}

/// A key head's group shares jobs where that saves a quarter of them, for sequences of the mean
/// length. ALiBi takes a job's rows to be one head's.
inline int64_t packing_for(const Forward& pass) {
  if (pass.alibi_slopes) return 1;
  const Sequences& batch = pass.query_sequences;
  const int64_t length =
      batch.packed() ? ceil_div(batch.length, greater<int64_t>(batch.count, 1)) : batch.length;
  const int64_t apart = ceil_div(length, kJobRows) * pass.group;
  return 4 * ceil_div(length * pass.group, kJobRows) <= 3 * apart ? pass.group : 1;
}

}  // namespace forward

template <class T, int Size, bool Plain>
void forward_on_hopper(const Forward& pass, const Context& context, Workspace& workspace) {
  using namespace forward;
  using Memory = Shared<T, Size, Plain>;
  const int64_t packing = packing_for(pass);
  const QueryJobs jobs(pass, {kJobRows, packing, 1}, workspace);
  const MaskTiles masks(pass, {Memory::kKeys, false, packing}, context, workspace);
  uint32_t* drawn = workspace.take<uint32_t>(1);
  if (workspace.counting()) return;

  // A page of another size than a multiple of 16 is its row's only one.
  const int box = pass.block_table && pass.page_size % kTile == 0
                      ? std::gcd(pass.page_size, Memory::kKeys)
                      : Memory::kKeys;
  const float score_scale = Plain ? pass.scale : Scoring(pass).unit;
  const Work work{pass,
                  jobs,
                  Scoring(pass),
                  masks,
                  Divisor(packing),
                  Divisor(pass.page_size),
                  score_scale,
                  score_scale * kLog2E,
                  box,
                  drawn,
                  {pass.q, pass.size, kWarpgroupRows},
                  {pass.k, pass.size, box},
                  {pass.v, pass.value_size, box}};
  prepare_forward(pass, context);
  check_rows(pass, context);
  jobs.list(pass, context, drawn);
  const int blocks = lesser<uint32_t>(jobs.most(), multiprocessor_count());
  launch(context, attend_on_hopper<T, Size, Plain>, {blocks, kHopperThreads, sizeof(Memory)}, work);
  jobs.join(pass, context);
}

}  // namespace polykern::attention
