#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_centered_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, false, false, context, workspace);
  if (workspace.counting()) return;
  with_cutlass_type(left.dtype(), [&]<class Element, class T>(Element, T) {
    run_hopper_gemm<Element, float, Centered<T>, false>(left, right, pass.epilogue, context);
  });
}

}  // namespace polykern::gemm
