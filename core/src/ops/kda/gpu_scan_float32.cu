#include "ops/kda/scan.cuh"

namespace polykern::kda {

template void start_scan<float, 64, true>(const Context&, const Round&, bool);
template void start_scan<float, 64, false>(const Context&, const Round&, bool);
template void start_scan<float, 128, true>(const Context&, const Round&, bool);
template void start_scan<float, 128, false>(const Context&, const Round&, bool);

}  // namespace polykern::kda
