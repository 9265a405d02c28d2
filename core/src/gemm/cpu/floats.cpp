#include "gemm/cpu/few_rows.h"
#include "gemm/cpu/mainloop.h"

namespace polykern::gemm {

template <Isa>
void multiply_floats_cpu(const Gemm& pass, const Context& context, Workspace& workspace) {
  if (has_few_rows(pass)) return workspace.counting() ? void() : multiply_few_rows(pass, context);
  multiply(DenseSource{pass.left.natural()}, DenseSource{pass.right.natural()}, pass.epilogue,
           pass.float16_accumulators, context, workspace);
}

template void multiply_floats_cpu<kIsa>(const Gemm&, const Context&, Workspace&);

}  // namespace polykern::gemm
