#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_floats_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  const bool down = pass.right.natural().mn_major;
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, down, false, context, workspace);
  if (workspace.counting()) return;
  const auto run = [&]<class Element, class Acc, class Out>(Element, Acc, Out) {
    (down ? run_hopper_gemm<Element, Acc, Out, true>
          : run_hopper_gemm<Element, Acc, Out, false>)(left, right, pass.epilogue, context);
  };
  if (left.dtype() == DType::bfloat16) return run(cutlass::bfloat16_t{}, float{}, gpu::BFloat16{});
  if (left.dtype() != DType::float16) unexpected_dtype(left.dtype());
  if (pass.float16_accumulators) return run(cutlass::half_t{}, cutlass::half_t{}, gpu::Float16{});
  run(cutlass::half_t{}, float{}, gpu::Float16{});
}

}  // namespace polykern::gemm
