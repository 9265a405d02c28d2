#include "ops/linear/sm90/tiling.h"

namespace polykern::linear {
namespace {

// Rough microseconds on an H100. Only their ratios matter.
constexpr double kLaunchTime = 3, kTimePerPartial = 2.6e-6;
double tile_time(int tokens, double size_k) {
  const double per_1024 = tokens == 256 ? 10 : tokens == 128 ? 6.5 : tokens == 64 ? 5.4 : 4.7;
  return 1 + tokens / 256.0 + size_k / 1024 * per_1024;
}

struct Planner {
  int64_t tokens, size_k;
  int pairs;

  double time_of(const WeightPass& pass) const {
    const int64_t items =
        ceil_div(tokens, pass.tokens) * ceil_div(pass.channels, kPairChannels) * pass.parts;
    const double adding = kLaunchTime + kTimePerPartial * pass.parts * tokens * pass.channels;
    return ceil_div(items, pairs) * tile_time(pass.tokens, 1.0 * size_k / pass.parts) +
           (pass.parts > 1 ? adding : 0);
  }

  WeightPass quickest(int64_t first_channel, int64_t channels, int most_parts) const {
    WeightPass best{32, 1, first_channel, channels};
    for (WeightPass pass = best; pass.tokens <= 256; pass.tokens *= 2) {
      for (pass.parts = 1; pass.parts <= most_parts; ++pass.parts) {
        if (time_of(pass) < time_of(best)) best = pass;
      }
      if (pass.tokens >= tokens) break;
    }
    return best;
  }
};

}  // namespace

std::vector<WeightPass> plan_weight_passes(int64_t tokens, int64_t channels, int64_t size_k,
                                           int pairs) {
  const Planner planner{tokens, size_k, pairs};
  const int64_t down = ceil_div(tokens, 256), tiles = down * ceil_div(channels, kPairChannels);
  // Splitting only serves to fill the GPU, which also bounds the workspace.
  const int most_parts = clamped<int64_t>(lesser(size_k / 512, 2 * pairs / tiles), 1, 16);
  const WeightPass whole = planner.quickest(0, channels, most_parts);

  const int64_t in_full_rounds = tiles / pairs * pairs / down * kPairChannels;
  if (in_full_rounds == 0 || in_full_rounds >= channels) return {whole};
  const WeightPass wide = planner.quickest(0, in_full_rounds, 1),
                   rest = planner.quickest(in_full_rounds, channels - in_full_rounds, 1);
  if (planner.time_of(wide) + kLaunchTime + planner.time_of(rest) < planner.time_of(whole))
    return {wide, rest};
  return {whole};
}

}  // namespace polykern::linear
