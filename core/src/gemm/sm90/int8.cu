#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_int8_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, false, false, context, workspace);
  if (!workspace.counting())
    run_hopper_gemm<int8_t, int32_t, void, false>(left, right, pass.epilogue, context);
}

}  // namespace polykern::gemm
