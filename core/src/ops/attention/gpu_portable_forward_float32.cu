#include "ops/attention/portable_forward.cuh"

namespace polykern::attention {

template void forward_in_tiles<float>(const Forward&, const Context&);

}  // namespace polykern::attention
