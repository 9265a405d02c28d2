// rope with a head norm. One small kernel writes each token's coefficients, with a thread for each
// pair. The norms' kernels then apply them, in their one pass over each tensor.
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/rope/angles.cuh"
#include "ops/rope/normed.h"

namespace polykern::rope {
namespace {

constexpr int kThreads = 256;

struct Work : Call {
  float* table;
  double log2_rate;
  Faults faults;
};

__global__ void __launch_bounds__(kThreads)
    write_coefficients(const POLYKERN_GRID_CONSTANT Work work) {
  const int64_t token = gpu::thread_index() / work.pairs, pair = gpu::thread_index() % work.pairs;
  const int64_t row = token / work.length;
  if (row >= work.batch) return;
  const int64_t position = work.position(row, token % work.length);
  const int64_t a = work.interleaved ? 2 * pair : pair, b = a + (work.interleaved ? 1 : work.pairs);
  const auto entry = [&](const Strided<3>& table, int64_t channel) {
    return gpu::load_any(table, table.offset(row, position, work.half_tables ? pair : channel));
  };
  Rotation<float> by{NAN, NAN, NAN, NAN};
  if (!work.tables) {
    by = generated_rotation(position, pair, work.log2_rate, work.transposed);
  } else if (position >= 0 && position < work.table_rows) {
    by = Rotation<float>::of(entry(work.cos, a), entry(work.sin, a), entry(work.cos, b),
                             entry(work.sin, b), work.transposed);
  } else {
    work.faults.report(Fault::positions, position);
  }
  float *own = work.table + token * 4 * work.pairs, *other = own + 2 * work.pairs;
  own[a] = by.own_a, own[b] = by.own_b, other[a] = by.other_a, other[b] = by.other_b;
}

}  // namespace

void run_normed_gpu(const Normed& pass, const Context& context, Workspace& workspace) {
  const Call call(pass.rotation);
  const int64_t pairs = call.batch * call.length * call.pairs;
  float* table = workspace.take<float>(4 * pairs);
  if (!workspace.counting()) {
    gpu::launch(context, write_coefficients, {ceil_div(pairs, kThreads), kThreads},
                Work{call, table, log2_rate_of(call), pass.faults});
  }
  for (auto [inputs, from, to, grad_weight] : pass.tensors) {
    if (to.size == 0) continue;
    inputs.rotation = {table, inputs.rotation.heads, int(call.pairs), call.interleaved};
    if (call.transposed) {
      norm::run_gpu(norm::Backward(inputs, from, to, grad_weight), context, workspace);
    } else if (!workspace.counting()) {
      norm::run_gpu(norm::Forward(inputs, to), context);
    }
  }
}

}  // namespace polykern::rope
