// Stream compaction by prefix sums. One block walks through the sequences, a thread for each.
#include "math/reductions.cuh"
#include "ops/kda/gpu/schedule.cuh"

namespace polykern::kda {
namespace {

constexpr int kThreads = 512;

struct Listing : Inputs {
  Schedule schedule;
  bool hands_on_states;
};

__global__ void __launch_bounds__(kThreads) list_work(const POLYKERN_GRID_CONSTANT Listing in) {
  __shared__ int64_t totals[Schedule::kLists];
  const Schedule& to = in.schedule;
  if (threadIdx.x < Schedule::kLists) totals[threadIdx.x] = 0;
  for (int64_t first = 0; first < in.sequences.count; first += kThreads) {
    const int64_t sequence = first + threadIdx.x;
    const bool present = sequence < in.sequences.count && in.state_row(sequence) >= 0;
    const Span steps = present ? in.span(sequence) : Span{};
    const bool wanted = present && (steps.end > steps.begin || in.hands_on_states);
    const bool chunked = wanted && in.is_chunked(sequence);
    const int own[] = {chunked ? int(ceil_div(steps.end - steps.begin, kStretch)) : 0, chunked,
                       wanted && !chunked};
    int64_t places[Schedule::kLists];
#pragma unroll
    for (int list = 0; list < Schedule::kLists; ++list) {
      places[list] = static_cast<uint32_t>(sum_before(own[list]));
      places[list] += totals[list];
    }
    // Only offsets that fall can overfill a list.
    const auto room = [&](int list) {
      return lesser<int64_t>(own[list], to.most[list] - places[list]);
    };
    for (int64_t i = 0; i < room(Schedule::kStretches); ++i)
      to.stretches[places[Schedule::kStretches] + i] = Schedule::stretch_of(sequence, steps, i);
    if (room(Schedule::kChunked) > 0) to.chunked[places[Schedule::kChunked]] = sequence;
    if (room(Schedule::kRecurrent) > 0) to.recurrent[places[Schedule::kRecurrent]] = sequence;
    __syncthreads();
#pragma unroll
    for (int list = 0; list < Schedule::kLists; ++list) {
      if (threadIdx.x == kThreads - 1)
        totals[list] = lesser(places[list] + own[list], to.most[list]);
    }
  }
  __syncthreads();
  if (threadIdx.x <= Schedule::kLists)
    to.counts[threadIdx.x] = threadIdx.x < Schedule::kLists ? totals[threadIdx.x] : 0;
}

}  // namespace

Schedule::Schedule(const Inputs& in) {
  const Sequences& batch = in.sequences;
  most[kChunked] = most[kRecurrent] = batch.count;
  most[kStretches] = batch.count * ceil_div(batch.length, kStretch);
}

Schedule::Schedule(const Context& context, const Inputs& in, bool hands_on_states,
                   Workspace& workspace)
    : Schedule(in) {
  const Sequences& batch = in.sequences;
  if (!batch.packed()) return;
  const int64_t with_tokens =
      lesser(batch.count, batch.length / (greater(in.recurrent_steps, 0) + 1));
  if (in.recurrent_steps >= 0) most[kChunked] = with_tokens;
  most[kStretches] = with_tokens ? batch.length / kStretch + with_tokens : 0;
  counts = workspace.take<uint32_t>(kLists + 1);
  stretches = workspace.take<Stretch>(most[kStretches]);
  chunked = workspace.take<uint32_t>(most[kChunked]);
  recurrent = workspace.take<uint32_t>(most[kRecurrent]);
  if (!workspace.counting())
    launch(context, list_work, {1, kThreads}, Listing{in, *this, hands_on_states});
}

}  // namespace polykern::kda
