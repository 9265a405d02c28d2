// Split-K's reduction. A thread finishes one result of a GEMM that was split along K.
#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/split_k.cuh"
#include "gpu/runtime/launch.cuh"

namespace polykern::gemm {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

template <class Acc>
struct Work {
  const Acc* partials;
  int count;
  Epilogue epilogue;
};

template <class Acc>
__global__ void __launch_bounds__(kThreads)
    add_in_order(const POLYKERN_GRID_CONSTANT Work<Acc> work) {
  const RowsView& out = work.epilogue.out;
  const int across = (int(out.size) + kThreads - 1) / kThreads;
  const int row = blockIdx.x / across, column = blockIdx.x % across * kThreads + threadIdx.x;
  wait_for_last_kernel();
  if (column >= out.size) return;
  Acc sum = 0;
#pragma unroll 16
  for (int i = 0; i < work.count; ++i)
    sum += work.partials[(i * out.count + row) * out.size + column];
  finish_one(work.epilogue, row, column, sum);
}

}  // namespace

template <class Acc>
void add_partials(const Acc* partials, int count, const Epilogue& last, const Context& context) {
  launch_dependent(context, add_in_order<Acc>,
                   {last.out.count * ceil_div(last.out.size, kThreads), kThreads},
                   Work<Acc>{partials, count, last});
}

template void add_partials(const float*, int, const Epilogue&, const Context&);
template void add_partials(const int32_t*, int, const Epilogue&, const Context&);

}  // namespace polykern::gemm
