#pragma once

#include <dlpack/dlpack.h>

#include <string_view>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

/// A way to run CPU work on several threads.
struct ParallelFor {
  int threads = 1;
  /// Calls `worker(closure)` on between 1 and `threads` threads, and returns when all have.
  void (*run)(int threads, void (*worker)(void*), void* closure) = nullptr;
};

/// The OpenMP runtime already in the process if there is one, and otherwise a private pool.
POLYKERN_PUBLIC ParallelFor default_parallel_for();

/// Where and how an operator runs.
struct Context {
  DLDevice device = {kDLCPU, 0};
  /// The `cudaStream_t` or `hipStream_t` that GPU work is queued on.
  void* stream = nullptr;
  /// Without a `run` function, `default_parallel_for()` is used.
  ParallelFor parallel = {};
  /// The name of the kernel to use. If empty, the fastest that accepts the arguments.
  std::string_view kernel = {};
};

/// Throws ValueError if a GPU kernel has met a bad index since the last time that this threw. It
/// does not wait. Every operator on a GPU calls it first.
POLYKERN_PUBLIC void raise_gpu_errors();

/// Blocks until the context's stream is idle, and then calls `raise_gpu_errors`. No operator waits.
POLYKERN_PUBLIC void wait(const Context& context);

}  // namespace POLYKERN_PUBLIC polykern
