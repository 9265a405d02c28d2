// Queueing work on a context's stream, with every failure turned into an exception.
#pragma once

#include "gpu/arch/vendor.cuh"
#include "polykern/context.h"

namespace polykern::gpu {

void throw_on_failure(Status status, const char* doing);

inline Stream stream_of(const Context& context) { return static_cast<Stream>(context.stream); }

/// Of the current device.
int multiprocessor_count();
size_t most_shared_bytes();  ///< That a block can have.

void fill_bytes(const Context& context, void* memory, uint8_t value, size_t bytes);

/// Grids have one axis, because only that one goes past 65,535.
struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// Throws if no grid can be so large.
void prepare_launch(const void* kernel, const Grid& grid);

template <class Parameters>
void launch(const Context& context, void (*kernel)(Parameters), const Grid& grid,
            const Parameters& parameters) {
  if (grid.blocks == 0) return;
  prepare_launch(reinterpret_cast<const void*>(kernel), grid);
  throw_on_failure(start_kernel(kernel, dim3(grid.blocks), grid.threads, grid.shared_bytes,
                                stream_of(context), parameters),
                   "launching a kernel");
}

/// False, with nothing launched, if the GPU has no early launches.
bool try_early_launch(const Context& context, const void* kernel, const Grid& grid,
                      const void* parameters);

/// Programmatic dependent launch: it overlaps the stream's last kernel, from where that calls
/// `let_next_kernel_start`. `kernel` must call `wait_for_last_kernel` before it touches memory.
template <class Parameters>
void launch_dependent(const Context& context, void (*kernel)(Parameters), const Grid& grid,
                      const Parameters& parameters) {
  if (!try_early_launch(context, reinterpret_cast<const void*>(kernel), grid, &parameters))
    launch(context, kernel, grid, parameters);
}

}  // namespace polykern::gpu
