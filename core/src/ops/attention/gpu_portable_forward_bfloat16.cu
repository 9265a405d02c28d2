#include "ops/attention/portable_forward.cuh"

namespace polykern::attention {

template void forward_in_tiles<gpu::BFloat16>(const Forward&, const Context&);

}  // namespace polykern::attention
