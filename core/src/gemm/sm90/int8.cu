#include "gemm/sm90/mainloop.cuh"

namespace polykern::gemm {

void multiply_int8_hopper(const Gemm& pass, const Context& context, Workspace& workspace) {
  const RowsView left = stage(pass.left, false, false, context, workspace);
  const RowsView right = stage(pass.right, false, false, context, workspace);
  if (workspace.counting()) return;
  const RowsView& out = pass.epilogue.out;
  // Tiles are halved for as long as they all still run at once.
  const auto fit = [&](int columns) {
    return ceil_div(out.count, kGemmRows) * ceil_div(out.size, columns) <=
           gpu::multiprocessor_count();
  };
  (fit(64)    ? run_hopper_gemm<int8_t, int32_t, void, false, false, 64>
   : fit(128) ? run_hopper_gemm<int8_t, int32_t, void, false, false, 128>
              : run_hopper_gemm<int8_t, int32_t, void, false>)(left, right, pass.epilogue, context);
}

}  // namespace polykern::gemm
