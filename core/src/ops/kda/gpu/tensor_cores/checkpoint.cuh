// How the backward pass keeps the state and its gradient: as the first 20 bits of each float32.
// The gradients of a gate's parameters are sums over a whole head, which can cancel to much less
// than their terms, so that bfloat16 would not do. Split bfloat16 would take 32 bits.
#pragma once

#include "gpu/tile/split.cuh"

namespace polykern::kda::tensor_cores {

using namespace gpu;

/// A lane's four pairs of a tile.
struct KeptTile {
  Part high;         // Truncated.
  uint32_t nibbles;  // Nibble i of each half follows that half of word i.

  __device__ __forceinline__ static KeptTile of(const float (&pairs)[8]) {
    const auto pick = [&](int first, int second, uint32_t places) {
      return pick_bytes(__float_as_uint(pairs[first]), __float_as_uint(pairs[second]), places);
    };
    const auto next_bytes = [&](int first) {
      return pick_bytes(pick(first, first + 4, 0x51), pick(first + 1, first + 5, 0x51), 0x5410);
    };
    return {{{pick(0, 1, 0x7632), pick(2, 3, 0x7632), pick(4, 5, 0x7632), pick(6, 7, 0x7632)}},
            (next_bytes(0) >> 4 & 0x0f0f0f0f) | (next_bytes(2) & 0xf0f0f0f0)};
  }

  /// Nibble n stands for n + 1/2 sixteenths of the high part's last place.
  __device__ __forceinline__ SplitTile split() const {
    // Pairs of 128, of 2^-11, and of -127.5 times that.
    constexpr uint32_t kBias = 0x43004300, kStep = 0x3a003a00, kOffset = 0xbd7fbd7f;
    Part low;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t biased = mask_and_set(nibbles >> 4 * i, 0x000f000f, kBias);
      const uint32_t fraction = multiply_add_pairs<BFloat16>(biased, kStep, kOffset);
      low.words[i] = multiply_add_pairs<BFloat16>(high.words[i] & 0xff80ff80, fraction, 0);
    }
    return {high, low};
  }
};

/// 16 keys and 16 values.
struct Checkpoint {
  uint4 highs[kTileLanes];
  uint32_t nibbles[kTileLanes];

  __device__ __forceinline__ void store(const KeptTile& own) {
    const TileWords& w = own.high.words;
    store_streaming(highs + tile_lane(), uint4{w[0], w[1], w[2], w[3]});
    store_streaming(nibbles + tile_lane(), own.nibbles);
  }
};

}  // namespace polykern::kda::tensor_cores
