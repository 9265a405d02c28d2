// The forward products when experts have few rows each, so that only reading the weights counts. A
// block takes up to 8 rows of one expert, and a strip of 16 of its channels: beside a gate, 8 gates
// and their ups. The grid has room for any routing, and the blocks left over end at once.
#include "gpu/tile/rows.cuh"
#include "math/scalar_math.cuh"
#include "ops/experts/gating.h"
#include "ops/experts/gpu/blocks.cuh"
#include "ops/linear/gpu/strip.cuh"

namespace polykern::experts {
namespace {

using namespace gpu;

constexpr int kTokens = 8, kHalf = kTile / 2;

struct Work : Product {
  linear::StripShape shape;
  int strips;
};

template <class T, int Bits, bool SmallGroups>
__global__ void __launch_bounds__(linear::kMostTeams* kTileLanes, 1)
    multiply_strip(const POLYKERN_GRID_CONSTANT Work work) {
  using Strip = linear::Strip<T, Bits, kTokens, SmallGroups>;
  let_next_kernel_start();
  const int strip = blockIdx.x % work.strips;
  const bool gated = work.epilogue == Epilogue::gate;
  const auto channel_of = [&](int own) {
    if (!gated) return lesser(strip * kTile + own, work.columns() - 1);
    const int gate = lesser(strip * kHalf + own % kHalf, work.width() - 1), half = own / kHalf;
    return work.gate.interleaved ? 2 * gate + half : half * work.width() + gate;
  };
  wait_for_last_kernel();
  const Block block = find_block(work.groups, kTokens, blockIdx.x / work.strips);
  if (block.count == 0) return;

  const Stack& stack = work.stack;
  using Stored = std::conditional_t<Bits == 16, T, uint8_t>;
  Strip(
      work.shape,
      [&](int own) -> typename Strip::Channel {
        const int channel = channel_of(own);
        return {stack.values.at<Stored>(block.expert, channel, 0),
                stack.scale.at<float>(block.expert, channel, 0)};
      },
      [&](int own) {
        return static_cast<const T*>(work.x.elements.data) +
               work.x.offset(block.first + lesser(own, block.count - 1));
      })
      .run();

  // Those past the last channel repeat it, and leave it to its owner.
#pragma unroll 1
  for (int item = threadIdx.x; item < block.count * kHalf; item += blockDim.x) {
    const int token = item / kHalf, own = item % kHalf, row = block.first + token;
    float values[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = channel_of(half * kHalf + own);
      values[half] = Strip::result(token, half * kHalf + own);
      if (work.bias) values[half] += load_any(work.bias, work.bias.offset(block.expert, channel));
      if (!gated && strip * kTile + half * kHalf + own == channel)
        round_into(*work.out.at<T>(row, channel), values[half]);
    }
    if (!gated || strip * kHalf + own >= work.width()) continue;
    const Gating<math::ScalarMath> gating(work.gate);
    gating.mark(values[0], values[1]);
    round_into(*work.out.at<T>(row, strip * kHalf + own), gating(values[0], values[1]).value);
#pragma unroll
    for (int half = 0; half < 2 && work.preactivation; ++half) {
      round_into(*work.preactivation.at<T>(work.sources.tokens[row], work.sources.choices[row],
                                           channel_of(half * kHalf + own)),
                 values[half]);
    }
  }
}

}  // namespace

bool suits_strips(const Product& pass) {
  const Stack& stack = pass.stack;
  const Groups& groups = pass.groups;
  return !pass.backward && size_of(pass.out.dtype) == 2 && stack.size > 0 &&
         groups.most_rows <= greater(kTokens * groups.count * 3 / 4, 2 * kTokens) &&
         RowLayout(pass.x.elements, pass.x.size).aligned &&
         RowLayout(stack.values, stack.size >> stack.nibbles()).aligned;
}

void multiply_in_strips(const Product& pass, const Context& context) {
  const Stack& stack = pass.stack;
  const int bits = stack.nibbles() ? 4 : 8 * size_of(stack.values.dtype);
  const Work work{
      pass,
      {uint32_t(int64_t{stack.size} * bits / 8), uint32_t(stack.size),
       uint32_t(stack.group ? stack.size / stack.group : 1),
       stack.group ? __builtin_ctz(stack.group / linear::kSubgroup) : 30, stack.scale.strides[2]},
      int(ceil_div(pass.columns(), kTile))};
  const int64_t blocks = pass.groups.most_tiles(kTokens) * work.strips;
  if (blocks == 0) return;
  const bool small = work.shape.has_small_groups(bits);
  with_half_type(pass.out.dtype, [&]<class T>(T) {
    const auto kernel = bits == 16 ? multiply_strip<T, 16, false>
                        : bits == 8
                            ? (small ? multiply_strip<T, 8, true> : multiply_strip<T, 8, false>)
                            : (small ? multiply_strip<T, 4, true> : multiply_strip<T, 4, false>);
    launch_dependent(context, kernel, work.shape.grid(blocks, kTokens), work);
  });
}

}  // namespace polykern::experts
