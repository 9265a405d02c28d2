// Applies the spans' affine maps one after another, in float32, which leaves the state at each
// boundary in place of that map's offset. A block takes 16 value columns of one head of one
// sequence, and each 32 lanes 16 keys of those.
#include "ops/kda/chunks.cuh"

namespace polykern::kda {
namespace {

__global__ void __launch_bounds__(kKdaMaxHeadSize / kTile * kTileLanes)
    compose_spans(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<float>(job, [&](uint32_t item) {
    const int keys = job.padded_keys, first_key = tile_team() * kTile;
    const int corner = split_off(item, job.padded_values / kTile) * kTile * keys;
    const int direction = split_off(item, job.directions());
    const int head = job.first_head + split_off(item, job.round_heads);
    const Leg leg = job.spans.find(job, job.sequences.count + item);
    if (leg.index != 1 || !job.wants(leg.sequence, head)) return;

    const auto summary = [&](int turn) {
      const int index = direction == kForward ? turn : leg.count - turn;
      return job.summary(leg.first_boundary + index, head, direction);
    };
    // The first span was summarised from its true start.
    for (int turn = 2; turn < leg.count; ++turn) {
      const float* before = summary(turn - 1) + corner;
      const float* map = summary(turn) + job.padded_values * keys + first_key;
      float* after = summary(turn) + corner + first_key;
      // Otherwise each product below would wait for memory in its turn.
      for (int key = tile_lane(); key < keys; key += kTileLanes) prefetch(map + key * keys);
      Sums state = Sums::load<Read::plain>(after, keys);
#pragma unroll 2
      for (int key = 0; key < keys; key += kTile) {
        Left<float>(Sums::load<Read::plain>(before + key, keys))
            .add_product<Read::plain>(state, map + key * keys, keys);
      }
      state.store<Read::plain>(after, keys);
      __syncthreads();
    }
  });
}

}  // namespace

void compose(const Context& context, const Round& round) {
  const int64_t items = round.spans.boundaries * round.round_heads * round.directions() *
                        (round.padded_values / kTile);
  launch_job(context, compose_spans, round, items, round.padded_keys / kTile * kTileLanes);
}

}  // namespace polykern::kda
