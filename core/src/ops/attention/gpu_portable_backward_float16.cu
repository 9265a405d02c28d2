#include "ops/attention/portable_backward.cuh"

namespace polykern::attention {

template void backward_in_tiles<gpu::Float16>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
