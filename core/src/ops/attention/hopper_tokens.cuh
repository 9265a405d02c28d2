// How Hopper's kernels read tokens: by the copy engine, into swizzled panels of 64 channels.
#pragma once

#include "gpu/hopper_panels.cuh"
#include "ops/attention/edges.cuh"

namespace polykern::attention {

/// Steps are given two axes: a window of `tile` steps, and where that window ends. A copy can thus
/// put the window's end at its sequence's, and get zeros for the steps beyond, which may hold NaN.
gpu::hopper::TensorMap map_tokens(const Strided<4>& tokens, const Sequences& batch, int64_t heads,
                                  int size, int tile);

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
                                             const gpu::hopper::TensorMap& map, TokenRun run,
                                             uint64_t& barrier) {
  const int count = clamped(run.count, 0, Rows);
#pragma unroll
  for (int panel = 0; panel < Columns / gpu::kPanelColumns; ++panel) {
    gpu::hopper::start_box_copy(
        to.rows[panel], &map,
        {panel * gpu::kPanelColumns, Rows - count, run.step + count, run.head, run.row}, barrier);
  }
}
#endif

}  // namespace polykern::attention
