// Shares the groups' rows out between blocks, on the device, so that the host never waits.
#pragma once

#include "gpu/tile/tile.cuh"
#include "ops/experts/kernels.h"

namespace polykern::experts {

/// Rows of one expert.
struct Block {
  int expert, first, count;
};

/// The block of this number, counting through the groups. It has no rows if there are fewer. Each
/// team finds it for itself.
__device__ __forceinline__ Block find_block(const Groups& groups, int height, int number) {
  using namespace gpu;
  const int each = (groups.count + kTileLanes - 1) / kTileLanes;
  const int first = tile_lane() * each, end = lesser(first + each, groups.count);
  const auto blocks_of = [&](int expert) {
    return (groups.offsets[expert + 1] - groups.offsets[expert] + height - 1) / height;
  };
  int own = 0;
#pragma unroll 4
  for (int expert = first; expert < end; ++expert) own += blocks_of(expert);
#pragma unroll
  for (int bit = 1, sum = own; bit < kTileLanes; bit *= 2) {
    const int other = team_shuffle(sum, tile_lane() ^ bit);
    number -= tile_lane() & bit ? other : 0;
    sum += other;
  }
  const bool holds = number >= 0 && number < own;
  Block block{first};
  if (holds) {
    while (number >= blocks_of(block.expert)) number -= blocks_of(block.expert++);
    block.first = groups.offsets[block.expert] + number * height;
    block.count = lesser(height, groups.offsets[block.expert + 1] - block.first);
  }
  const int holder = greater(lowest_lane(team_ballot(holds)), 0);
  return {team_shuffle(block.expert, holder), team_shuffle(block.first, holder),
          team_shuffle(block.count, holder)};
}

}  // namespace polykern::experts
