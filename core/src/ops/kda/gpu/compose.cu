// Applies the spans' affine maps one after another, in float32, which leaves the state at each
// boundary in place of that map's offset. A block takes 8 value columns of one head of one
// sequence. Each thread sums a slice of the old keys into four new ones, and then the slices are
// added in order.
#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {
namespace {

constexpr int kThreads = 256, kValues = 8;

template <int Keys>
struct alignas(16) BlockMemory {
  static constexpr int kSlices = kThreads * 4 / Keys;

  float state[kValues][Keys];
  float slices[kSlices][kValues][Keys];
};

template <int Keys>
__device__ __forceinline__ void apply(const float* linear, float* offset,
                                      BlockMemory<Keys>& memory) {
  constexpr int kDepth = Keys / BlockMemory<Keys>::kSlices, kBatch = lesser(kDepth, 16);
  constexpr int kOwn = kValues * Keys / kThreads;
  const int slice = threadIdx.x / (Keys / 4), column = threadIdx.x % (Keys / 4) * 4;
  float totals[kOwn], sums[kValues][4] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) totals[i] = offset[i * kThreads + threadIdx.x];
#pragma unroll 1
  for (int first = slice * kDepth; first < (slice + 1) * kDepth; first += kBatch) {
    float rows[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_pairs<4>(linear + (first + i) * Keys + column, rows[i]);
    __syncthreads();
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
#pragma unroll
      for (int i = 0; i < kBatch; i += 4) {
        float old[4];
        load_pairs<4>(&memory.state[value][first + i], old);
#pragma unroll
        for (int n = 0; n < 16; ++n) sums[value][n % 4] += old[n / 4] * rows[i + n / 4][n % 4];
      }
    }
  }
#pragma unroll
  for (int value = 0; value < kValues; ++value)
    store_pairs<4>(&memory.slices[slice][value][column], sums[value]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int place = i * kThreads + threadIdx.x;
#pragma unroll
    for (const auto& part : memory.slices) totals[i] += part[place / Keys][place % Keys];
    offset[place] = memory.state[place / Keys][place % Keys] = totals[i];
  }
}

template <int Keys>
__global__ void __launch_bounds__(kThreads, 2) compose_spans(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ BlockMemory<Keys> memory;
  for_each_item<float>(job, [&](uint32_t item) {
    const int first_value = split_off(item, job.padded_values / kValues) * kValues;
    const int direction = split_off(item, job.directions());
    const int head = job.first_head + split_off(item, job.round_heads);
    const Leg leg = job.spans.find(job, job.sequences.count + item);
    if (leg.index != 1 || !job.wants(leg.sequence, head)) return;

    const auto rows = [&](int turn, int first) {
      const int index = direction == kForward ? turn : leg.count - turn;
      return job.summary(leg.first_boundary + index, head, direction).at(first, 0);
    };
    // The first span was summarised from its true start.
    for (int place = threadIdx.x; place < kValues * Keys; place += kThreads) {
      memory.state[place / Keys][place % Keys] = rows(1, first_value)[place];
    }
    for (int turn = 2; turn < leg.count; ++turn) {
      apply(rows(turn, job.padded_values), rows(turn, first_value), memory);
    }
  });
}

}  // namespace

void compose(const Context& context, const Round& round) {
  const int64_t items = round.spans.boundaries * round.round_heads * round.directions() *
                        (round.padded_values / kValues);
  with_key_size(round, [&](auto keys) {
    launch_job(context, compose_spans<keys()>, round, items, kThreads);
  });
}

}  // namespace polykern::kda
