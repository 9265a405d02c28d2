#pragma once

#include "polykern/context.h"
#include "runtime/portable.h"

namespace polykern {

/// How many threads to give `work` elements, so that each has enough to repay waking it.
int threads_for(const Context& context, int64_t work);

void run_tasks(const Context& context, int threads, int64_t tasks,
               void (*task)(const void* closure, int64_t index), const void* closure);

/// Calls `body(index)` for each index below `tasks`, in no fixed order. `body` must not throw.
template <class Body>
POLYKERN_INLINE void parallel_for(const Context& context, int threads, int64_t tasks,
                                  const Body& body) {
  const auto call = [](const void* closure, int64_t index) {
    (*static_cast<const Body*>(closure))(index);
  };
  run_tasks(context, threads, tasks, call, &body);
}

/// Calls `body(begin, end)` on ranges that cover `count` items of `item_work` elements each. The
/// ranges depend on the thread count, so results must not depend on the ranges.
template <class Body>
POLYKERN_INLINE void parallel_ranges(const Context& context, int64_t count, int64_t item_work,
                                     const Body& body) {
  const int threads = threads_for(context, count * item_work);
  // Several ranges a thread, so that one slow thread does not hold the rest up.
  const int64_t tasks = lesser<int64_t>(count, threads == 1 ? 1 : 4 * threads);
  parallel_for(context, threads, tasks,
               [&](int64_t task) { body(count * task / tasks, count * (task + 1) / tasks); });
}

}  // namespace polykern
