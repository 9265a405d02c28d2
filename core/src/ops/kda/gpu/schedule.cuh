// Lists a packed batch's work on the device, so that the kernels' time follows its tokens however
// many of its sequences are short or empty. Other batches need no lists.
#pragma once

#include "ops/kda/gpu/round.cuh"

namespace polykern::kda {

/// Up to 64 tokens of one sequence, counted from its start.
struct alignas(16) Stretch {
  int64_t step;
  uint32_t sequence;
  int16_t tokens;  // 0 for padding.
  bool first, last;
};

struct Schedule {
  enum List { kStretches, kChunked, kRecurrent, kLists };

  /// The lists' lengths, and then the count of the items that a kernel's blocks have drawn.
  uint32_t* counts = nullptr;
  Stretch* stretches = nullptr;
  uint32_t *chunked = nullptr, *recurrent = nullptr;  // Sequences.
  int64_t most[kLists];

  /// It queues the listing, unless the workspace only counts. If it `hands_on_states`, empty
  /// sequences have work too.
  Schedule(const Context& context, const Inputs& in, bool hands_on_states, Workspace& workspace);
  /// With no lists.
  explicit Schedule(const Inputs& in);

  POLYKERN_INLINE bool listed() const { return counts != nullptr; }
  __device__ __forceinline__ uint32_t count(List list) const {
    return listed() ? counts[list] : most[list];
  }

  __device__ __forceinline__ int64_t sequence(List list, uint32_t number) const {
    return !listed() ? number : (list == kChunked ? chunked : recurrent)[number];
  }

  __device__ __forceinline__ Stretch stretch(const Inputs& in, uint32_t number) const {
    if (listed()) return stretches[number];
    const int index = split_off(number, ceil_div(in.sequences.length, kStretch));
    return in.is_chunked(number) ? stretch_of(number, in.span(number), index) : Stretch{};
  }

  __device__ __forceinline__ static Stretch stretch_of(uint32_t sequence, const Span& steps,
                                                       int64_t index) {
    const int64_t step = steps.begin + index * kStretch, left = steps.end - step;
    return {step, sequence, int16_t(clamped<int64_t>(left, 0, kStretch)), index == 0,
            left <= kStretch};
  }

  /// For a kernel whose blocks stride through a list, with `each` items for each of its entries.
  int64_t blocks_for(List list, int64_t each, int resident) const {
    const int64_t items = most[list] * each;
    return listed() ? lesser<int64_t>(items, resident * multiprocessor_count()) : items;
  }
};

// In recurrent.cu, and in the folders of their names.

void run_recurrent(const Context& context, const Forward& pass, const Schedule& schedule);

namespace float32 {
void run(const Context& context, const Round& whole, Workspace& workspace);
}

namespace tensor_cores {
void run(const Context& context, const Round& whole, const Schedule& schedule,
         Workspace& workspace);
}

namespace sm90 {
/// Of the calls that `tensor_cores` takes.
bool takes(const Context& context, const Round& round);
void run(const Context& context, const Round& whole, const Schedule& schedule,
         Workspace& workspace);
}  // namespace sm90

}  // namespace polykern::kda
