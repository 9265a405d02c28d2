// How Hopper's kernels read tokens: by the copy engine, into swizzled panels of 64 channels.
#pragma once

#include "gpu/hopper_panels.cuh"
#include "ops/attention/edges.cuh"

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
  int64_t pitches[3];  ///< Of rows, steps and heads, in the offset's unit of 16 bytes.

  TokenMap(const Strided<4>& tokens, int size, int tile);
};

/// Calls `body<T, Size>()` with the call's dtype and the least head size that holds its heads.
template <class Body>
void with_hopper_sizes(const Inputs& in, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    if (greater(in.size, in.value_size) <= 64) return body.template operator()<T, 64>();
    body.template operator()<T, 128>();
  };
  in.q.dtype == DType::float16 ? with_type(gpu::Float16{}) : with_type(gpu::BFloat16{});
}

/// The first `count` steps of a tile, from `step` on.
struct TokenRun {
  int row, head, step, count;
};

#if POLYKERN_HOPPER
template <class T, int Rows, int Columns>
__device__ __forceinline__ void start_tokens(gpu::hopper::Panels<T, Rows, Columns>& to,
                                             const TokenMap& from, TokenRun run,
                                             uint64_t& barrier) {
  const int count = clamped(run.count, 0, Rows);
  const int64_t offset = run.row * from.pitches[0] + (run.step + count - Rows) * from.pitches[1] +
                         run.head * from.pitches[2];
  const int low = offset & (from.kDigit - 1), high = offset >> from.kDigitBits & (from.kDigit - 1);
#pragma unroll
  for (int panel = 0; panel < Columns / gpu::kPanelColumns; ++panel) {
    gpu::hopper::start_box_copy(to.rows[panel], &from.map,
                                {panel * gpu::kPanelColumns, Rows - count, low, high, 0}, barrier);
  }
}
#endif

}  // namespace polykern::attention
