// Applies the spans' affine maps one after another, in float32, which leaves the state at each
// boundary in place of that map's offset. A block takes 8 value columns of one head of one
// sequence. Each thread sums a slice of the old keys into four new ones, and then the slices are
// added in order.
#include "ops/kda/gpu/round.cuh"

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
__global__ void __launch_bounds__(kThreads, 2)
    compose_spans(const POLYKERN_GRID_CONSTANT Round round) {
  __shared__ BlockMemory<Keys> memory;
  uint32_t item = blockIdx.x;
  const int first_value = split_off(item, round.padded_values / kValues) * kValues;
  const int direction = split_off(item, round.directions());
  const int head = round.first_head + split_off(item, round.round_heads);
  const Leg leg = round.spans.after(round, item);
  if (leg.index != 1) return;

  const auto rows = [&](int turn, int first) {
    const int index = direction == kForward ? turn : leg.count - turn;
    return round.summary(leg.first_boundary + index, head, direction).from(0, first).data;
  };
  // The first span was summarised from its true start.
  for (int place = threadIdx.x; place < kValues * Keys; place += kThreads) {
    const int value = first_value + place / Keys, key = place % Keys;
    memory.state[place / Keys][key] = rows(1, first_value)[place];
    if (!round.in_place) continue;
    const float* start = round.given(leg.sequence, head, kForward).at(key, value);
    *round.copy_of_start(leg, head).at(key, value) = start ? *start : 0;
  }
  for (int turn = 2; turn < leg.count; ++turn) {
    apply(rows(turn, round.padded_values), rows(turn, first_value), memory);
  }
}

}  // namespace

void compose(const Context& context, const Round& round) {
  const int64_t items = round.spans.boundaries * round.round_heads * round.directions() *
                        (round.padded_values / kValues);
  with_key_size(
      round, [&](auto keys) { launch(context, compose_spans<keys()>, {items, kThreads}, round); });
}

}  // namespace polykern::kda
