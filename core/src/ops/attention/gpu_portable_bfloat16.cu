#include "ops/attention/portable_backward.cuh"
#include "ops/attention/portable_forward.cuh"

namespace polykern::attention {

template void forward_in_tiles<gpu::BFloat16>(const Forward&, const Context&);
template void backward_in_tiles<gpu::BFloat16>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
