#include "ops/attention/gpu/portable_tiles.cuh"

namespace polykern::attention {

void run_portable(const Forward& pass, const Context& context, Workspace& workspace) {
  gpu::with_float_type(pass.q.dtype,
                       [&]<class T>(T) { forward_in_tiles<T>(pass, context, workspace); });
}

void run_portable(const Backward& pass, const Context& context, Workspace& workspace) {
  gpu::with_float_type(pass.q.dtype,
                       [&]<class T>(T) { backward_in_tiles<T>(pass, context, workspace); });
}

}  // namespace polykern::attention
