// How Hopper's kernels read tokens: by TMA, into swizzled panels of 64 channels.
#pragma once

#include "gpu/arch/sm90/panels.cuh"
#include "runtime/portable.h"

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

  TokenMap(const Strided<4>& tokens, int size, int tile)
      : map(gpu::hopper::describe({tokens.data,
                                   2,
                                   {uint64_t(size), uint64_t(tile), kDigit, kDigit, 1},
                                   {uint64_t(tokens.strides[1]) * 2, 16, 16 * kDigit},
                                   uint32_t(tile)})),
        pitches{tokens.strides[0] / 8, tokens.strides[1] / 8, tokens.strides[2] / 8} {}
};

/// The first `count` steps of a tile, from `step` on.
struct TokenRun {
  int row, head, step, count;
};

#if POLYKERN_HOPPER
/// Calls `body(panel, coordinates)` for each box of a run, in a map whose tiles have so many
/// `rows`.
template <int Panels, class Body>
__device__ __forceinline__ void for_each_box(const TokenMap& map, const TokenRun& run, int rows,
                                             const Body& body) {
  const int missing = rows - clamped(run.count, 0, rows);
  const int64_t offset =
      run.row * map.pitches[0] + (run.step - missing) * map.pitches[1] + run.head * map.pitches[2];
  const int low = offset & (map.kDigit - 1), high = offset >> map.kDigitBits & (map.kDigit - 1);
#pragma unroll
  for (int panel = 0; panel < Panels; ++panel) {
    const int at[] = {panel * gpu::kPanelColumns, missing, low, high, 0};
    body(panel, at);
  }
}

/// It fills all of `to`, or so many `rows` from `first` on.
template <class T, int Rows, int Columns>
__device__ __forceinline__ void start_tokens(gpu::hopper::Panels<T, Rows, Columns>& to,
                                             const TokenMap& from, const TokenRun& run,
                                             uint64_t& barrier, int first = 0, int rows = Rows) {
  constexpr int kPanels = gpu::hopper::Panels<T, Rows, Columns>::kPanels;
  for_each_box<kPanels>(from, run, rows, [&](int panel, const int (&at)[5]) {
    gpu::hopper::tma_load(to.rows[panel][first], &from.map, at, barrier);
  });
}

/// Brings into the L2 cache what would fill a tile of this shape.
template <class T, int Rows, int Columns>
__device__ __forceinline__ void prefetch_tokens(const gpu::hopper::Panels<T, Rows, Columns>&,
                                                const TokenMap& from, const TokenRun& run) {
  constexpr int kPanels = gpu::hopper::Panels<T, Rows, Columns>::kPanels;
  for_each_box<kPanels>(from, run, Rows,
                        [&](int, const int (&at)[5]) { gpu::hopper::tma_prefetch(&from.map, at); });
}
#endif

}  // namespace polykern::attention
