#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_wide_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  const bool mn_major = pass.left.natural().mn_major;
  const RowsView left = stage(pass.left, mn_major, false, context, workspace);
  const RowsView right = stage(pass.right, true, false, context, workspace);
  if (workspace.counting()) return;
  with_cutlass_type(left.dtype(), [&]<class Element>(Element, auto) {
    (mn_major ? run_hopper_gemm<Element, float, float, true, true>
              : run_hopper_gemm<Element, float, float, true>)(left, right, pass.epilogue, context);
  });
}

}  // namespace polykern::gemm
