#include "gemm/gpu/split_k.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_floats_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  // The few tiles of a long K would leave most of the GPU idle.
  if (count_splits(pass) >= 8) return multiply_floats_portable(pass, context, workspace);
  if (pass.epilogue.centers) return multiply_centered_hopper(pass, context, workspace);
  if (pass.epilogue.out.dtype() == DType::float32)
    return multiply_wide_hopper(pass, context, workspace);
  const bool down = pass.right.natural().mn_major;
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, down, false, context, workspace);
  if (workspace.counting()) return;
  const auto run = [&]<class Element, class Acc, class Out>(Element, Acc, Out) {
    (down ? run_hopper_gemm<Element, Acc, Out, true>
          : run_hopper_gemm<Element, Acc, Out, false>)(left, right, pass.epilogue, context);
  };
  if (pass.float16_accumulators) return run(cutlass::half_t{}, cutlass::half_t{}, gpu::Float16{});
  with_cutlass_type(left.dtype(), [&](auto element, auto out) { run(element, float{}, out); });
}

}  // namespace polykern::gemm
