#include "ops/attention/split_kernel.cuh"

namespace polykern::attention {

template void split::forward<gpu::BFloat16>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::attention
