#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {

/// In scan.cuh. instances.cmake lists its instances.
template <class T, int Keys, bool Outputs>
void start_scan(const Context& context, const Round& round, bool summarising);

template <class T>
void scan(const Context& context, const Round& round, bool summarising) {
  with_key_size(round, [&](auto keys) {
    const bool outputs = !summarising && !round.backward;
    (outputs ? start_scan<T, keys(), true> : start_scan<T, keys(), false>)(context, round,
                                                                           summarising);
  });
}

template void scan<Float16>(const Context&, const Round&, bool);
template void scan<float>(const Context&, const Round&, bool);

}  // namespace polykern::kda
