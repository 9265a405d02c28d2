#include "ops/kda/scan.cuh"

namespace polykern::kda {

template void start_scan<float, 256, true>(const Context&, const Round&, bool);

}  // namespace polykern::kda
