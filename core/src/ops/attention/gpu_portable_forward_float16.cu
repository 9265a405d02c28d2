#include "ops/attention/portable_forward.cuh"

namespace polykern::attention {

template void forward_in_tiles<gpu::Float16>(const Forward&, const Context&);

}  // namespace polykern::attention
