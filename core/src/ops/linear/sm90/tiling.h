// How Hopper's weight-only kernel shares a GEMM out among pairs of blocks.
#pragma once

#include <vector>

#include "runtime/portable.h"

namespace polykern::linear {

/// A pair's tile has this many channels, and 32, 64, 128 or 256 tokens.
constexpr int kPairChannels = 256;

/// One launch, which takes all the tokens and some of the channels.
struct WeightPass {
  int tokens;  ///< Of a tile.
  int parts;   ///< Into which K is split.
  int64_t first_channel, channels;
};

/// The quickest by an estimate: one pass, or wide tiles and then narrow ones for the last round.
/// Only a single pass has several parts, and never more than one for each 512 of K.
std::vector<WeightPass> plan_weight_passes(int64_t tokens, int64_t channels, int64_t size_k,
                                           int pairs);

}  // namespace polykern::linear
