// How the split kernels share out a batch's keys.
#pragma once

#include "math/reductions.cuh"
#include "ops/attention/gpu/gqa_rows.cuh"
#include "ops/attention/gpu/partials.cuh"

namespace polykern::attention::split {

using namespace gpu;

constexpr int kLeastSplit = 64;

/// Splits are numbered through the batch.
struct Splits {
  int first, count;
};

struct Split : GqaForward {
  int gqa_rows;  ///< Of a key head.
  Divisor per_split, per_key_head;
  int spare_splits;  ///< To hand out by length. With none, each sequence is one split.
  Splits* splits;
  /// For each split, key head and GQA row.
  Partials partials;

  __device__ __forceinline__ int64_t partial(int split, int key_head, int gqa_row) const {
    return (split * key_heads + key_head) * gqa_rows + gqa_row;
  }

  /// The groups of 16 keys, from a multiple of 16 so that none spans two pages, that are seen.
  __device__ __forceinline__ Range steps_of(int64_t sequence) const {
    const Band band(*this, place(sequence));
    const Range keys = band.keys_of(0, band.queries - 1);
    return keys.begin < keys.end ? Range{keys.begin / kTile, (keys.end + kTile - 1) / kTile}
                                 : Range{};
  }

  /// The sequence that has this split, or -1.
  __device__ __forceinline__ int find(int split, Splits& found) const {
    found = {split, 1};
    if (spare_splits == 0) return split;
    const int sequences = query_sequences.count;
    const auto length_of = [&](int sequence) {
      const Range steps = sequence < sequences ? steps_of(sequence) : Range{};
      return steps.end - steps.begin;
    };
    const int first_length = length_of(tile_lane());
    int64_t total = first_length;
    for (int i = kTileLanes + tile_lane(); i < sequences; i += kTileLanes) total += length_of(i);
    total = greater<int64_t>(wave_sum(total, kTileLanes), spare_splits * (kLeastSplit / kTile));
    for (int base = 0, before = 0; base < sequences; base += kTileLanes) {
      const int64_t length = base ? length_of(base + tile_lane()) : first_length;
      const int count =
          base + tile_lane() < sequences ? greater<int>(length * spare_splits / total, 1) : 0;
      int end = count;
      for (int distance = 1; distance < kTileLanes; distance *= 2) {
        const int lower = team_shuffle(end, tile_lane() - distance);
        if (tile_lane() >= distance) end += lower;
      }
      if (const uint32_t later = team_ballot(before + end > split)) {
        const int lane = lowest_lane(later);
        found = {before + team_shuffle(end - count, lane), team_shuffle(count, lane)};
        return base + lane;
      }
      before += team_shuffle(end, kTileLanes - 1);
    }
    return -1;
  }
};

/// Each dtype has a file of its own, which keeps them quick to compile.
template <class T>
void forward(const Forward& pass, const Context& context, Workspace& workspace);

/// Joins the results of each sequence's splits.
void join(const Split& pass, const Context& context);

}  // namespace polykern::attention::split
