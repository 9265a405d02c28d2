// Quantised weights with up to 16 tokens. A block takes a strip of 16 channels.
#include "gemm/gpu/epilogue.cuh"
#include "ops/linear/gpu/strip.cuh"
#include "ops/linear/gpu/strips.cuh"

namespace polykern::linear {
namespace {

struct Work : StagedGemm {
  StripShape shape;
};

/// Without the bound's 1, the compiler saves registers by delaying most of an iteration's loads.
template <class X, int Bits, int Tokens, bool SmallGroups>
__global__ void __launch_bounds__(kMostTeams* kTileLanes, 1)
    multiply_strip(const POLYKERN_GRID_CONSTANT Work work) {
  let_next_kernel_start();
  using Own = Strip<X, Bits, Tokens, SmallGroups>;
  Own strip(
      work.shape,
      [&](int own) -> typename Own::Channel {
        const int channel = lesser<int>(blockIdx.x * kTile + own, work.weight.count - 1);
        return {
            static_cast<const uint8_t*>(work.weight.elements.data) + channel * work.weight.pitch(),
            static_cast<const float*>(work.scale.elements.data) + channel * work.scale.pitch()};
      },
      [&](int token) {
        return static_cast<const X*>(work.x.elements.data) +
               lesser<int>(token, work.x.count - 1) * work.x.pitch();
      });
  wait_for_last_kernel();
  strip.run();

  const int rows = work.epilogue.out.count, own = threadIdx.x % kTile,
            channel = blockIdx.x * kTile + own;
  if (channel >= work.weight.count) return;
#pragma unroll 1
  for (int row = threadIdx.x / kTile; row < rows; row += blockDim.x / kTile) {
    typename Own::Acc sum = 0;
#pragma unroll 1
    for (int token = row; token < work.x.count; token += rows) sum = Own::result(token, own, sum);
    finish_one(work.epilogue, row, channel, sum);
  }
}

StripShape shape_of(const StagedGemm& work) {
  return {uint32_t(work.weight.size), uint32_t(work.x.size), uint32_t(work.scale.size),
          work.group_shift, work.scale.stride()};
}

template <class X, int Bits, int Tokens, bool SmallGroups>
void launch_strips(const StagedGemm& given, const Context& context) {
  const Work work{given, shape_of(given)};
  launch_dependent(context, multiply_strip<X, Bits, Tokens, SmallGroups>,
                   work.shape.grid(ceil_div(work.weight.count, kTile), Tokens), work);
}

bool has_nibbles(const StagedGemm& work) { return work.weight.dtype() == DType::uint8; }

bool has_small_groups(const StagedGemm& work) {
  return shape_of(work).has_small_groups(has_nibbles(work) ? 4 : 8);
}

template <class X, int Bits>
void run(const StagedGemm& work, const Context& context) {
  if constexpr (sizeof(X) == 2) {
    if (has_small_groups(work))
      return (work.x.count <= 8 ? launch_strips<X, Bits, 8, true>
                                : launch_strips<X, Bits, 16, true>)(work, context);
  }
  (work.x.count <= 8 ? launch_strips<X, Bits, 8, false>
                     : launch_strips<X, Bits, 16, false>)(work, context);
}

}  // namespace

bool suits_strips(const StagedGemm& work) {
  // A few long channels would leave most of the GPU idle.
  const bool fills =
      4 * work.weight.count >= kTile * multiprocessor_count() || work.weight.size <= 16 << 10;
  // Each strip reads all the tokens, which with small groups only pays for a small matrix.
  const bool is_small = work.weight.count * work.x.size <= 1 << 25;
  return fills && work.x.count <= (has_small_groups(work) && !is_small ? 8 : 16);
}

void multiply_in_strips(const StagedGemm& work, const Context& context) {
  const DType dtype = work.x.dtype();
  if (dtype == DType::int8) return run<int8_t, 8>(work, context);
  with_half_type(dtype,
                 [&]<class X>(X) { (has_nibbles(work) ? run<X, 4> : run<X, 8>)(work, context); });
}

}  // namespace polykern::linear
