#include "gemm/cpu/mainloop.h"

namespace polykern::gemm {

template <Isa>
void multiply_floats_cpu(const Gemm& pass, const Context& context, Workspace& workspace) {
  multiply(DenseSource{pass.left.natural()}, DenseSource{pass.right.natural()}, pass.epilogue,
           pass.float16_accumulators, context, workspace);
}

template void multiply_floats_cpu<kIsa>(const Gemm&, const Context&, Workspace&);

}  // namespace polykern::gemm
