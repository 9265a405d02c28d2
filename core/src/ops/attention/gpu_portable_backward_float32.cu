#include "ops/attention/portable_backward.cuh"

namespace polykern::attention {

template void backward_in_tiles<float>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::attention
