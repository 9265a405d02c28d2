#include "ops/kda/scan.cuh"

namespace polykern::kda {

template void start_scan<Float16, 64, true>(const Context&, const Round&, bool);
template void start_scan<Float16, 64, false>(const Context&, const Round&, bool);
template void start_scan<Float16, 128, true>(const Context&, const Round&, bool);
template void start_scan<Float16, 128, false>(const Context&, const Round&, bool);
template void start_scan<Float16, 256, true>(const Context&, const Round&, bool);
template void start_scan<Float16, 256, false>(const Context&, const Round&, bool);

}  // namespace polykern::kda
