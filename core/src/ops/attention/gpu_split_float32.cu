#include "ops/attention/split_kernel.cuh"

namespace polykern::attention {

template void split::forward<float>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
