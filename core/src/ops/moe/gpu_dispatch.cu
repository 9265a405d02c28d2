// Dispatch is a counting sort in four launches, with no order left to timing:
//   select  a wave takes a token, and finds its best experts one at a time
//   rank    a block takes a chunk of the queue of choices, and ranks each within its expert
//   place   a block adds the counts of the chunks before its own, which gives the rows
//   copy    a thread reads one pack of a token, and writes it to each of the token's rows
#include "gpu/divisor.cuh"
#include "math/reductions.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/zero_rows.cuh"

namespace polykern::moe {
namespace {

using gpu::kWaveSize;
constexpr int kWaves = kThreads / kWaveSize;
/// Every block of `place` reads every chunk's counts, so there are not many.
constexpr int kMostChunks = 128;

template <int PerLane>
__global__ __launch_bounds__(kThreads) void select_kernel(const Selection call) {
  const int64_t token = gpu::thread_index() / kWaveSize;
  if (token >= call.tokens) return;
  const int lane = gpu::lane_index();

  gpu::AnyFloat gates[PerLane], bias[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = lesser(i * kWaveSize + lane, call.num_experts - 1);
    gates[i] = gpu::AnyFloat(call.gates, call.gates.offset(token, expert));
    if (call.bias) bias[i] = gpu::AnyFloat(call.bias, call.bias.offset(expert));
  }
  // 0 is an expert that is taken or missing, and 1 is NaN.
  uint32_t keys[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const float score = gates[i].value(call.gates.dtype) + bias[i].value(call.bias.dtype);
    keys[i] = i * kWaveSize + lane >= call.num_experts ? 0
              : score == score                         ? gpu::sort_key(score)
                                                       : 1;
  }

  for (int first = 0; first < call.k; first += kWaveSize) {
    int chosen;  // Each lane keeps one choice, so that they are written together.
    const int count = lesser(call.k - first, kWaveSize);
    for (int choice = 0; choice < count; ++choice) {
      uint32_t best = keys[0];
      int best_expert = lane;
#pragma unroll
      for (int i = 1; i < PerLane; ++i) {
        if (keys[i] > best) best = keys[i], best_expert = i * kWaveSize + lane;
      }
      const int expert = ~gpu::wave_max(best == gpu::wave_max(best) ? ~best_expert : 0);
#pragma unroll
      for (int i = 0; i < PerLane; ++i) keys[i] = expert - lane == i * kWaveSize ? 0 : keys[i];
      if (lane == choice) chosen = expert;
    }
    if (lane >= count) return;
    call.experts[token * call.k + first + lane] = chosen;
    gpu::store_any(call.weights, call.weights.offset(token, first + lane),
                   gpu::load_any(call.gates, call.gates.offset(token, chosen)));
  }
}

struct Queue : Placement {
  int chunk_size, chunks;
  gpu::Divisor inner;  // How many choices share a token, or when padded a rank.
  int* counts;         // [chunks, E]
  int* starts;         // [E]: where each expert's rows start.
  Faults faults;

  struct Choice {
    int token, choice;
    int expert;  // -1 for none, and for a bad index.
  };

  Queue(const Placement& call, const Faults& faults, Workspace& workspace)
      : Placement(call),
        chunk_size(kThreads * greater<int64_t>(2, ceil_div(choices(), kThreads * kMostChunks))),
        chunks(greater<int64_t>(1, ceil_div(choices(), chunk_size))),
        inner(padded ? tokens : k),
        counts(workspace.take<int>(chunks * num_experts)),
        starts(workspace.take<int>(num_experts)),
        faults(faults) {}

  __device__ Choice at(uint32_t place) const {
    const int remainder = inner.split_off(place);
    const int token = padded ? remainder : place, choice = padded ? place : remainder;
    const int64_t expert = experts.integer(token, choice);
    if (expert < -1 || expert >= num_experts) faults.report(Fault::expert, expert);
    return {token, choice, expert >= 0 && expert < num_experts ? int(expert) : -1};
  }

  /// `rows` holds each choice's rank within its chunk until `place` overwrites it.
  __device__ int& rank_of(const Choice& choice) const {
    return rows[choice.token * k + choice.choice];
  }
};

__global__ __launch_bounds__(kThreads) void rank_kernel(const Queue queue) {
  int* seen_by_wave = gpu::dynamic_shared<int>();  // [kWaves, E]
  for (int i = threadIdx.x; i < kWaves * queue.num_experts; i += kThreads) seen_by_wave[i] = 0;
  __syncthreads();

  int* seen = seen_by_wave + gpu::wave_index() * queue.num_experts;
  const uint32_t run = queue.chunk_size / kWaves;
  const uint32_t begin = blockIdx.x * uint32_t(queue.chunk_size) + gpu::wave_index() * run;
  const uint32_t end = lesser<uint32_t>(begin + run, queue.choices());
  for (uint32_t first = begin; first < end; first += kWaveSize) {
    const uint32_t place = first + gpu::lane_index();
    const Queue::Choice choice = place < end ? queue.at(place) : Queue::Choice{0, 0, -1};
    const gpu::LaneMask rivals = gpu::lanes_sharing(choice.expert);
    const int ahead = gpu::count_lanes(rivals & gpu::lower_lanes());
    if (choice.expert >= 0) queue.rank_of(choice) = seen[choice.expert] + ahead;
    gpu::sync_wave();
    if (choice.expert >= 0 && ahead == 0) seen[choice.expert] += gpu::count_lanes(rivals);
    gpu::sync_wave();
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < queue.num_experts; expert += kThreads) {
    int total = 0;
    for (int wave = 0; wave < kWaves; ++wave) {
      int& cell = seen_by_wave[wave * queue.num_experts + expert];
      const int count = cell;
      cell = total;
      total += count;
    }
    queue.counts[blockIdx.x * queue.num_experts + expert] = total;
  }
  __syncthreads();
  for (uint32_t place = begin + gpu::lane_index(); place < end; place += kWaveSize) {
    const Queue::Choice choice = queue.at(place);
    if (choice.expert >= 0) queue.rank_of(choice) += seen[choice.expert];
  }
}

__global__ __launch_bounds__(kMoeMaxExperts) void place_kernel(const Queue queue) {
  __shared__ int totals[kMoeMaxExperts], earlier[kMoeMaxExperts], starts[kMoeMaxExperts];
  const int experts = queue.num_experts, expert = threadIdx.x;
  totals[expert] = earlier[expert] = 0;
  __syncthreads();

  const int slices = kMoeMaxExperts / experts, slice = expert / experts, column = expert % experts;
  if (slice < lesser(slices, queue.chunks)) {
    int all = 0, before = 0;
#pragma unroll 8
    for (int chunk = slice; chunk < queue.chunks; chunk += slices) {
      const int count = queue.counts[chunk * experts + column];
      all += count;
      before += chunk < blockIdx.x ? count : 0;
    }
    atomicAdd(totals + column, all);
    atomicAdd(earlier + column, before);
  }
  __syncthreads();

  const int total = totals[expert], total_before = gpu::sum_before(total);
  if (expert < experts) starts[expert] = queue.padded ? expert * queue.capacity : total_before;
  if (blockIdx.x == 0) {
    const int kept = lesser(total, queue.capacity), kept_before = gpu::sum_before(kept);
    if (expert < experts) {
      queue.starts[expert] = starts[expert];
      queue.offsets[expert + 1] = kept_before + kept;
      if (queue.choice_ends) queue.choice_ends[expert] = total_before + total;
    }
    if (expert == 0) queue.offsets[0] = 0;
  }
  __syncthreads();

  const uint32_t begin = blockIdx.x * uint32_t(queue.chunk_size);
  const uint32_t end = lesser<uint32_t>(begin + queue.chunk_size, queue.choices());
  for (uint32_t place = begin + threadIdx.x; place < end; place += kMoeMaxExperts) {
    const Queue::Choice choice = queue.at(place);
    const int slot =
        choice.expert < 0 ? queue.capacity : earlier[choice.expert] + queue.rank_of(choice);
    const bool kept = slot < queue.capacity;
    queue.assign(choice.token, choice.choice, kept ? starts[choice.expert] + slot : -1);
    if (!kept && queue.weights) {
      gpu::store_any(queue.weights, queue.weights.offset(choice.token, choice.choice), 0);
    }
  }
}

struct Copy : Placement {
  gpu::WideDivisor packs;
};

template <class T, int Width>
__global__ __launch_bounds__(kThreads) void copy_kernel(const Copy call) {
  int64_t token = gpu::thread_index();
  const int64_t column = call.packs.split_off(token) * Width;
  if (token >= call.tokens) return;
  const auto pack = gpu::Pack<T, Width>::load(call.x.at<T>(token, column));
  constexpr int kBatch = 8;
  for (int first = 0; first < call.k; first += kBatch) {
    int rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      rows[i] = first + i < call.k ? call.rows[token * call.k + first + i] : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] >= 0) pack.store(static_cast<T*>(call.y.data) + rows[i] * call.width + column);
    }
  }
}

struct IsPadding {
  const int *starts, *offsets;
  int experts;

  __device__ bool operator()(int row) const {
    int owner = 0;  // The last expert that starts at or before the row.
    for (int step = kMoeMaxExperts / 2; step > 0; step /= 2) {
      if (owner + step < experts && starts[owner + step] <= row) owner += step;
    }
    return row - starts[owner] >= offsets[owner + 1] - offsets[owner];
  }
};

void place_tokens(const Queue& queue, const Context& context) {
  gpu::launch(context, rank_kernel,
              {queue.chunks, kThreads, kWaves * queue.num_experts * sizeof(int)}, queue);
  gpu::launch(context, place_kernel, {queue.chunks, kMoeMaxExperts}, queue);
  if (!queue.y) return;

  const int width = gpu::widest_pack({queue.x, queue.y}, queue.width);
  const Copy copy{queue, gpu::WideDivisor(queue.width / width)};
  gpu::with_float_pack(queue.y.dtype, width, [&]<class T, class Width>(T, Width) {
    // Only the size of an element matters, so both half types share their kernels.
    using Bits = typename gpu::WordOf<sizeof(T)>::type;
    gpu::launch(context, copy_kernel<Bits, Width::value>,
                {ceil_div(queue.tokens * copy.packs.value, kThreads), kThreads}, copy);
  });
  if (!queue.fills_all_rows) {
    zero_rows(context, queue.y, queue.y_rows, queue.width,
              IsPadding{queue.starts, queue.offsets, queue.num_experts});
  }
}

}  // namespace

void dispatch_gpu(const MoeDispatch& op, const Context& context, Workspace& workspace) {
  const Queue queue(Placement(op), Faults::of<MoeDispatch>(context), workspace);
  if (workspace.counting()) return;
  const int per_lane = gpu::lanes_for(ceil_div(queue.num_experts, kWaveSize), kMoeMaxExperts);
  gpu::with_pack_width<kMoeMaxExperts / kWaveSize>(per_lane, [&]<class PerLane>(PerLane) {
    gpu::launch(context, select_kernel<PerLane::value>, {ceil_div(queue.tokens, kWaves), kThreads},
                Selection(op));
  });
  place_tokens(queue, context);
}

void permute_gpu(const MoePermute& op, const Context& context, Workspace& workspace) {
  permute_gpu_for(op, Faults::of<MoePermute>(context), context, workspace);
}

void permute_gpu_for(const MoePermute& op, const Faults& faults, const Context& context,
                     Workspace& workspace) {
  const Queue queue(Placement(op), faults, workspace);
  if (!workspace.counting()) place_tokens(queue, context);
}

}  // namespace polykern::moe
