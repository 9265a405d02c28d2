#include "ops/linear/hopper_gemm.cuh"

namespace polykern::linear {

void multiply_floats_hopper(const Product& pass, const Context& context, Workspace& workspace) {
  const bool down = pass.right.natural().terms_down;
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, down, false, context, workspace);
  if (workspace.counting()) return;
  const auto run = [&]<class Element, class Sum, class Out>(Element, Sum, Out) {
    (down ? run_hopper_gemm<Element, Sum, Out, true>
          : run_hopper_gemm<Element, Sum, Out, false>)(left, right, pass.epilogue, context);
  };
  if (left.dtype() == DType::bfloat16) return run(cutlass::bfloat16_t{}, float{}, gpu::BFloat16{});
  if (pass.float16_sums) return run(cutlass::half_t{}, cutlass::half_t{}, gpu::Float16{});
  run(cutlass::half_t{}, float{}, gpu::Float16{});
}

}  // namespace polykern::linear
