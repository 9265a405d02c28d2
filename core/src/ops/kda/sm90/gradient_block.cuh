// A persistent block of the backward pass's last stage. It takes one stretch of one query head at a
// time, value head by value head. Two warpgroups compute, and a third moves all the data but the
// checkpoints: it fetches the next task's operands once contraction.cuh has read this one's, and
// swaps the last task's gradients for this one's tokens while that runs.
#pragma once

#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/sm90/contraction.cuh"

namespace polykern::kda::sm90 {

using StretchOrder = Interleaved<kStretch>;
constexpr int kComputeWarps = hopper::kConsumerWarps, kComputeThreads = kComputeWarps * kTileLanes;
constexpr int kMoverThreads = hopper::kWarpgroupThreads;

/// A lane's share of a stretch of k or q, or of a gradient: [channel, token]. The tokens are one
/// chunk, and the channels are 8 apart.
using Columns = float[2][kChunk];

/// What both kinds of gate know of a task.
struct Header {
  Task task;
  StretchScales scales;
  float grad_betas[kStretch];  // Before the slopes.
};

/// `Own` has what one kind of gate needs besides, and the `Header` that it extends.
template <class Own>
struct BlockMemory : Own {
  Operands operands;
  /// Raw k and q, interleaved. Their gradients take their place.
  Matrix<kStretch> tokens[kReaders];
  typename Own::Header headers[2];
  hopper::Pipeline<1> operands_pipeline, tokens_pipeline;
};

#if POLYKERN_HOPPER
/// One warp calls this, after a barrier that follows the diagonal of dA.
__device__ __forceinline__ void write_grad_beta(const Job& job, const Header& header) {
  const Strided<4>& to = job.grads.beta;
  const Task& task = header.task;
#pragma unroll 1
  for (int token = tile_lane(); token < task.tokens; token += kTileLanes) {
    store_any(to, to.offset(task.row, task.step + token, task.head, 0),
              header.grad_betas[token] * header.scales.beta_slopes[token]);
  }
}

__device__ __forceinline__ void sync_computers() { hopper::named_barrier_sync(1, kComputeThreads); }
__device__ __forceinline__ void sync_movers() { hopper::named_barrier_sync(2, kMoverThreads); }

__device__ __forceinline__ void load_column(Matrix<kStretch>& rows, int left, float (&to)[kChunk]) {
  const BFloat16* own = rows.at(tile_lane(), left);
  load_run(own, to), load_run(own + kTurn * kSlab, to + 8);
}
__device__ __forceinline__ void store_column(Matrix<kStretch>& rows, int left,
                                             const float (&from)[kChunk]) {
  BFloat16* own = rows.at(tile_lane(), left);
  store_run(own, from), store_run(own + kTurn * kSlab, from + 8);
}

/// Puts the gradients of k and q in the place of the tokens. Those that are given treat the L2
/// norms as constants, so their parts along k and q come off. Both warpgroups call this.
template <int Room>
__device__ __forceinline__ void finish_readers(const Job& job, Columns (&grads)[kReaders],
                                               Matrix<kStretch> (&tokens)[kReaders],
                                               const StretchScales& scales,
                                               float4 (&scratch)[kComputeWarps][Room], int warp) {
  static_assert(Room >= 2 * kTileLanes);
  if (job.l2norm) {
    Columns raw[kReaders];
    float along[kReaders * kChunk];
#pragma unroll
    for (int n = 0; n < 2 * kReaders; ++n)
      load_column(tokens[n / 2], warp * kTile + n % 2 * 8, raw[n / 2][n % 2]);
#pragma unroll
    for (int n = 0; n < kReaders * kChunk; ++n) {
      const int which = n / kChunk, t = n % kChunk;
      along[n] = raw[which][0][t] * grads[which][0][t] + raw[which][1][t] * grads[which][1][t];
    }
    sum_over_rows(along);
    sync_wave();
    store_pairs<4>(&scratch[warp][tile_lane()].x, along);
    sync_computers();
    float terms[4];
#pragma unroll
    for (int other = 0; other < kComputeWarps; ++other) {
      load_pairs<4>(&scratch[other][tile_lane()].x, terms);
#pragma unroll
      for (int i = 0; i < 4; ++i) along[i] = other ? along[i] + terms[i] : terms[i];
    }
    const int row = tile_row(0);
    load_pairs<4>(scales.squared_norms[row / 4] + StretchOrder::first_token() + row % 4 * 4, terms);
    float4* const totals = scratch[warp] + kTileLanes;
    totals[tile_lane()] = {along[0] * terms[0], along[1] * terms[1], along[2] * terms[2],
                           along[3] * terms[3]};
    sync_wave();
#pragma unroll
    for (int n = 0; n < kReaders * kChunk; ++n) {
      const int which = n / kChunk, t = n % kChunk;
      if (n % 4 == 0) load_pairs<4>(&totals[n + tile_lane() % 4].x, terms);
#pragma unroll
      for (int c = 0; c < 2; ++c) grads[which][c][t] -= terms[n % 4] * raw[which][c][t];
    }
  }
#pragma unroll
  for (int n = 0; n < 2 * kReaders; ++n)
    store_column(tokens[n / 2], warp * kTile + n % 2 * 8, grads[n / 2][n % 2]);
}

/// The third warpgroup. `Gate` has the `Order` of the operands' rows, and moves what is its own.
template <class Gate>
class Mover {
  using Memory = BlockMemory<typename Gate::Memory>;
  using OperandPieces = RowPieces<typename Gate::Order, kMoverThreads>;
  using TokenPieces = RowPieces<StretchOrder, kMoverThreads>;

 public:
  __device__ __forceinline__ Mover(const Job& job, Memory& memory) : job_(job), memory_(memory) {}

  __device__ __forceinline__ void run() {
    for_each_stretch(job_, job_.round_heads / job_.group,
                     [&](const Stretch& stretch, int64_t number, int own) {
                       const int first = job_.first_head + own * job_.group;
#pragma unroll 1
                       for (int member = 0; member < job_.group; ++member)
                         take(Item(job_, stretch, first + member), number, member);
                     });
    acquire_header();
    if (thread() == 0) header(fill_).task.tokens = 0;
    hopper::arrive(memory_.operands_pipeline.full_barrier(fill_));
    store_last_task();
  }

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.x % kMoverThreads; }
  __device__ __forceinline__ auto& header(uint32_t fill) const { return memory_.headers[fill % 2]; }
  template <class Pieces>
  __device__ __forceinline__ static BFloat16* own_piece(Matrix<kStretch>& rows) {
    return rows.at(Pieces::row(), 8 * Pieces::piece());
  }

  /// And the operands' place. A slow mover may still be reading the header of two tasks ago.
  __device__ __forceinline__ void acquire_header() const {
    memory_.operands_pipeline.producer_acquire(fill_);
    sync_movers();
  }
  __device__ __forceinline__ void publish(hopper::Pipeline<1>& pipeline) const {
    group_copies(), wait_for_copies<0>();
    hopper::fence_async_proxy();
    hopper::arrive(pipeline.full_barrier(fill_));
  }

  __device__ __forceinline__ void take(const Item& item, int64_t number, int member) {
    float2* const sums =
        job_.parameter_sums + (number * job_.value_heads + item.head) * Gate::kParameters;
    if (item.tokens == 0) {
      if (job_.parameter_sums && thread() < Gate::kParameters) sums[thread()] = {};
      return;
    }
    if (thread() < kDirections) {
      if (const Checkpoint* checkpoint = item.checkpoint(job_, thread()))
        hopper::prefetch_bulk(checkpoint, job_.checkpoints_each() * sizeof(Checkpoint));
    } else if (const int n = thread() - kDirections;
               job_.gate_per_head && n < kDirections * kSizeTiles) {
      // Such tasks are too short to hide the fetch from HBM.
      hopper::prefetch_bulk(job_.part(item.head, n / kSizeTiles, n % kSizeTiles, item.token),
                            item.tokens * sizeof(Residual));
    }
    acquire_header();
    // Both halves mostly wait for memory, so they do it side by side.
    thread() < kStretch ? write_header(item, sums, member) : fetch_residuals(item);
    const Strided<4>& grad_out = job_.grads.out;
    OperandPieces::fetch(own_piece<OperandPieces>(memory_.operands.grad_out),
                         OperandPieces::in(grad_out, item.row, item.step, item.head),
                         pitch_of(grad_out), item.tokens);
    if (member == 0) prefetch_rows(job_.k, item, true), prefetch_rows(job_.q, item, true);
    if (!job_.gate_per_head) prefetch_rows(job_.g, item, false);
    publish(memory_.operands_pipeline);

    store_last_task();
    if (member == 0) {
#pragma unroll 1
      for (int which = 0; which < kReaders; ++which) {
        const Strided<4>& from = which == kKeys ? job_.k : job_.q;
        TokenPieces::fetch(own_piece<TokenPieces>(memory_.tokens[which]),
                           TokenPieces::in(from, item.row, item.step, item.head / job_.group),
                           pitch_of(from), item.tokens);
      }
    }
    Gate::fetch(job_, item, memory_);
    publish(memory_.tokens_pipeline);
    ++fill_;
  }

  /// By a thread for each token.
  __device__ __forceinline__ void write_header(const Item& item, float2* sums, int member) const {
    const int token = thread(), nearest = lesser(token, item.tokens - 1);
    const float2 norms = {*job_.factor(item.head, kQueryNorm, item.token + nearest),
                          *job_.factor(item.head, kKeyNorm, item.token + nearest)};
    const AnyFloat beta(job_.beta, job_.beta.offset(item.row, item.step + nearest, item.head));
    auto& own = header(fill_);
    Gate::describe(job_, item, token, own);
    const bool present = token < item.tokens;
    own.scales.set(job_, token, present ? norms : float2{},
                   present ? activate_beta(job_, beta.value(job_.beta.dtype)) : Math::Sigmoid{});
    Task& task = own.task;
    if (token < kDirections) task.checkpoints[token] = item.checkpoint(job_, token);
    if (token > 0) return;
    task.row = item.row, task.step = item.step, task.parameter_sums = sums;
    task.grad_v = job_.grads.v.at<BFloat16>(item.row, item.step, item.head, 0);
    task.sequence = item.sequence, task.head = item.head, task.tokens = item.tokens;
    task.first = member == 0, task.last = member + 1 == job_.group;
  }

  /// By two warps.
  __device__ __forceinline__ void fetch_residuals(const Item& item) const {
    // A panel's row has two tiles.
    const int piece = thread() % 8, row = thread() / 8 % 8;
    const int64_t pitch = 2 * job_.tokens() * sizeof(Residual);
    const auto* from =
        reinterpret_cast<const char*>(job_.part(item.head, kForward, piece / 4, item.token));
    BFloat16* to = memory_.operands.residuals[kForward].at(row, 8 * piece);
#pragma unroll 1
    for (int panel = 0; panel < kDirections * kSizeTiles / 2;
         ++panel, from += pitch, to += kStretch * kSlab) {
#pragma unroll
      for (int down = 0; down < kStretch; down += 8) {
        const uint32_t token = Gate::Order::token(row) + Gate::Order::token(down);
        start_copy(to + down * kSlab, from + 16 * (4 * token + (piece ^ token / 8) % 4),
                   int(token) < item.tokens);
      }
    }
  }

  __device__ __forceinline__ void prefetch_rows(const Strided<4>& tensor, const Item& item,
                                                bool by_query_head) const {
    const int token = thread() / 2, bytes = tensor.dtype == DType::float32 ? 4 : 2;
    if (token >= item.tokens) return;
    const int head = by_query_head ? item.head / job_.group : item.head;
    const char* half =
        static_cast<const char*>(tensor.data) +
        tensor.offset(item.row, item.step + token, head, thread() % 2 * kSlab) * bytes;
    prefetch(half);
    if (bytes == 4) prefetch(half + 128);
  }

  /// It waits for the results, and leaves the tokens' place free.
  __device__ __forceinline__ void store_last_task() const {
    memory_.tokens_pipeline.producer_acquire(fill_);
    if (fill_ == 0) return;
    const Task& task = header(fill_ - 1).task;
#pragma unroll 1
    for (int which = 0; which < (task.last ? kReaders : 0); ++which) {
      const Strided<4>& to = which == kKeys ? job_.grads.k : job_.grads.q;
      TokenPieces::store(own_piece<TokenPieces>(memory_.tokens[which]),
                         TokenPieces::in(to, task.row, task.step, task.head / job_.group),
                         pitch_of(to), task.tokens);
    }
    Gate::store(job_, task, memory_);
  }

  const Job& job_;
  Memory& memory_;
  uint32_t fill_ = 0;
};
#endif

template <class Gate>
__global__ void __launch_bounds__(hopper::kHopperThreads, 1)
    stretch_gradients(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  auto& memory = *hopper::held_shared<BlockMemory<typename Gate::Memory>>();
  if (threadIdx.x == 0) {
    memory.operands_pipeline.prepare(kMoverThreads, kComputeThreads);
    memory.tokens_pipeline.prepare(kMoverThreads, kComputeThreads);
  }
  __syncthreads();
  const int warp = uniform_team();
  if (warp >= kComputeWarps) {
    hopper::deallocate_registers<56>();
    return Mover<Gate>(job, memory).run();
  }
  hopper::allocate_registers<224>();
  typename Gate::Earlier earlier;
#pragma unroll 1
  for (uint32_t fill = 0;; ++fill) {
    memory.operands_pipeline.consumer_wait(fill);
    auto& header = memory.headers[fill % 2];
    if (header.task.tokens == 0) return;
    Sums sums(job, header.task, memory.operands, warp, [&] {
      write_grad_v<typename Gate::Order>(job, header.task, memory.operands, header.scales.betas);
    });
    memory.operands_pipeline.consumer_release_alone(fill);
    memory.tokens_pipeline.consumer_wait(fill);
    Gate(job, memory, header, sums, warp).run(earlier);
    memory.tokens_pipeline.consumer_release_alone(fill);
  }
#endif
}

template <class Gate>
void launch_gradients(const Context& context, const Job& job) {
  static_assert(sizeof(BlockMemory<typename Gate::Memory>) <= 227 << 10);
  const int64_t items = job.schedule.most[Schedule::kStretches] * (job.round_heads / job.group);
  launch(context, stretch_gradients<Gate>,
         {lesser<int64_t>(items, multiprocessor_count()), hopper::kHopperThreads,
          sizeof(BlockMemory<typename Gate::Memory>)},
         job);
}

}  // namespace polykern::kda::sm90
