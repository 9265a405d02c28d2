#include "ops/attention/gpu/schedule.cuh"
#include "polykern/error.h"
#include "runtime/text.h"

namespace polykern::attention {

Schedule::Schedule(const Slots& slots, int64_t heads, int64_t section, int64_t last_jobs,
                   bool last_slot_first)
    : slots(slots), heads_(heads), last_slot_first_(last_slot_first) {
  const int64_t all_heads = slots.sequences.rows * heads, jobs = all_heads * slots.per_row;
  if (jobs > INT32_MAX) {
    throw DeviceError(
        concat("attention: the tensors have ", jobs, " tiles, more than a grid holds"));
  }
  jobs_ = jobs;
  all_heads_ = all_heads;
  section_ = clamped<int64_t>(section, 1, greater<int64_t>(all_heads, 1));
  const int64_t last_heads = ceil_div(last_jobs, greater<int64_t>(slots.per_row, 1));
  last_section_ = greater<int64_t>(all_heads - last_heads, 0) / section_ * section_;
  section_jobs_ = gpu::Divisor(section_ * slots.per_row);
}

int64_t heads_in_cache(const Sequences& sequences, int64_t step_bytes) {
  // Two sections are under way at a time, and each half of the cache holds its own copy.
  constexpr int64_t kCacheBytes = 12 << 20;
  const int64_t length =
      sequences.length / (sequences.packed() ? greater<int64_t>(sequences.count, 1) : 1);
  return kCacheBytes / greater<int64_t>(length, 1) / greater<int64_t>(step_bytes, 1);
}

}  // namespace polykern::attention
