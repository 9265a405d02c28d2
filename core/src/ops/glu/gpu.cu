// An elementwise kernel. A thread takes one run of one row.
#include "gpu/divisor.cuh"
#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"
#include "math/scalar_math.cuh"
#include "ops/glu/kernels.h"

namespace polykern::glu {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct Work : Pass {
  WideDivisor runs;
};

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) glu_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kSize = kRunSize<T>;
  int64_t row = thread_index();
  const int64_t column = work.runs.split_off(row) * kSize;
  wait_for_last_kernel(), let_next_kernel_start();
  if (row >= work.gate.count) return;
  const auto load = [&](const RowsView& from) {
    return Run<T>::load(from.elements, from.offset(row), column);
  };
  const auto store = [&](const RowsView& to, const float (&values)[kSize]) {
    store_run<T>(to.elements, to.offset(row), column, values);
  };

  const Run<T> runs[] = {load(work.gate), load(work.up), Backward ? load(work.grad_out) : Run<T>{}};
  float gate[kSize], up[kSize], grad[kSize], out[kSize];
  runs[0].unpack(gate), runs[1].unpack(up), runs[2].unpack(grad);
  work.with_activation([&](auto activation) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto [value, slope] = math::ScalarActivations::with_slope(gate[i], activation());
      out[i] = value * up[i];
      gate[i] = grad[i] * slope * up[i], up[i] = grad[i] * value;
    }
  });
  if (Backward) store(work.grad_gate, gate), store(work.grad_up, up);
  if (work.out) store(work.out, out);
}

}  // namespace

void run_gpu(const Pass& pass, const Context& context) {
  bool whole = true;
  for (const RowsView* rows :
       {&pass.gate, &pass.up, &pass.out, &pass.grad_out, &pass.grad_gate, &pass.grad_up})
    whole &= has_whole_runs(*rows, 16 / size_of(pass.gate.dtype()));
  with_run_type(pass.gate.dtype(), whole, [&]<class T>(T) {
    const Work work{pass, WideDivisor(pass.gate.size / kRunSize<T>)};
    launch_dependent(context, pass.grad_out ? glu_kernel<T, true> : glu_kernel<T, false>,
                     {ceil_div(pass.gate.count * work.runs.value, kThreads), kThreads}, work);
  });
}

}  // namespace polykern::glu
