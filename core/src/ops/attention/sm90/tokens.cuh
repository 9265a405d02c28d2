// How Hopper's kernels read tokens: by TMA, into swizzled panels of 64 channels.
#pragma once

#include "gpu/arch/sm90/panels.cuh"
#include "ops/attention/gpu/edges.cuh"

namespace polykern::attention {

/// A tensor map for ragged tiles. It has a window of `tile` steps, and two axes that move the
/// window by any offset. A copy puts the window's end at its sequence's, and so gets zeros for the
/// steps beyond, which may hold NaN.
///
/// Near the tensor's start that offset is negative. Its two digits then wrap around 2^64 bytes. The
/// map can't start earlier instead, because TMA reads a map's first bytes for a box that is wholly
/// out of bounds.
struct TokenMap {
  static constexpr int kDigitBits = 30;
  static constexpr uint64_t kDigit = uint64_t{1} << kDigitBits;

  gpu::hopper::TensorMap map;
  int64_t pitches[3];  ///< Of rows, steps and heads, in multiples of 16 bytes, like the offset.

  TokenMap(const Strided<4>& tokens, int size, int tile);
};

/// Calls `body<T, Size>()` with the call's dtype and the least head size that holds its heads.
template <class Body>
void with_hopper_sizes(const Inputs& in, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    if (greater(in.size, in.value_size) <= 64) return body.template operator()<T, 64>();
    body.template operator()<T, 128>();
  };
  gpu::with_half_type(in.q.dtype, with_type);
}

/// The first `count` steps of a tile, from `step` on.
struct TokenRun {
  int row, head, step, count;
};

#if POLYKERN_HOPPER
/// A run, with its first step as an offset in one map.
struct LocatedRun {
  int64_t offset;
  int count;

  LocatedRun() = default;
  __device__ __forceinline__ LocatedRun(const TokenMap& map, TokenRun run)
      : offset(run.row * map.pitches[0] + run.step * map.pitches[1] + run.head * map.pitches[2]),
        count(run.count) {}

  __device__ __forceinline__ void skip(const TokenMap& map, int steps) {
    offset += steps * map.pitches[1], count -= steps;
  }
};

template <class T, int Rows, int Columns>
__device__ __forceinline__ void start_tokens(gpu::hopper::Panels<T, Rows, Columns>& to,
                                             const TokenMap& from, LocatedRun run,
                                             uint64_t& barrier) {
  const uint32_t missing = Rows - clamped(run.count, 0, Rows);
  const int64_t offset = run.offset - missing * from.pitches[1];
  const int low = offset & (from.kDigit - 1), high = offset >> from.kDigitBits & (from.kDigit - 1);
#pragma unroll
  for (int panel = 0; panel < Columns / gpu::kPanelColumns; ++panel) {
    gpu::hopper::tma_load(to.rows[panel], &from.map,
                          {panel * gpu::kPanelColumns, int(missing), low, high, 0}, barrier);
  }
}

template <class Tile>
__device__ __forceinline__ void start_tokens(Tile& to, const TokenMap& from, TokenRun run,
                                             uint64_t& barrier) {
  start_tokens(to, from, LocatedRun(from, run), barrier);
}
#endif

}  // namespace polykern::attention
