// Split-K's reduction. A thread finishes one result of a product that was split along its terms.
#include "gpu/launch.cuh"
#include "ops/linear/epilogue.cuh"
#include "ops/linear/partials.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

template <class Sum>
struct Work {
  const Sum* partials;
  int count;
  Epilogue epilogue;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads)
    add_in_order(const POLYKERN_GRID_CONSTANT Work<Sum> work) {
  const RowsView& out = work.epilogue.out;
  const int across = (int(out.size) + kThreads - 1) / kThreads;
  const int row = blockIdx.x / across, column = blockIdx.x % across * kThreads + threadIdx.x;
  wait_for_last_kernel();
  if (column >= out.size) return;
  Sum sum = 0;
#pragma unroll 4
  for (int i = 0; i < work.count; ++i)
    sum += work.partials[(i * out.count + row) * out.size + column];
  finish_one(work.epilogue, row, column, sum);
}

}  // namespace

template <class Sum>
void add_partials(const Sum* partials, int count, const Epilogue& last, const Context& context) {
  launch_dependent(context, add_in_order<Sum>,
                   {last.out.count * ceil_div(last.out.size, kThreads), kThreads},
                   Work<Sum>{partials, count, last});
}

template void add_partials(const float*, int, const Epilogue&, const Context&);
template void add_partials(const int32_t*, int, const Epilogue&, const Context&);

}  // namespace polykern::linear
