#include "ops/kda/gpu/float32/chunks.cuh"

namespace polykern::kda::float32 {

/// In scan.cuh. instances.cmake lists its instances.
template <int Keys, bool Outputs>
void start_scan(const Context& context, const Job& job);

void scan(const Context& context, const Job& job) {
  with_key_size(job, [&](auto keys) {
    const bool outputs = !job.summarising && !job.backward;
    (outputs ? start_scan<keys(), true> : start_scan<keys(), false>)(context, job);
  });
}

}  // namespace polykern::kda::float32
