// Adds up the stretches' terms of the gradients of dt_bias and A_log, with a block for each value
// head. Its threads share out the stretches and channels in a fixed way.
#include "ops/kda/gpu/round.cuh"

namespace polykern::kda {
namespace {

constexpr int kThreads = 1024;

struct Job : Round {
  int width;
  int64_t stretches;
  const uint32_t* counted;
};

__global__ void __launch_bounds__(kThreads) sum_stretches(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ float2 sums[kThreads];
  const int head = blockIdx.x, width = job.width, slices = blockDim.x / width;
  const auto sum_of = [](const float2* terms, int64_t count, int64_t stride) {
    double bias = 0, log_rate = 0;
#pragma unroll 8
    for (int64_t i = 0; i < count; ++i)
      bias += terms[i * stride].x, log_rate += terms[i * stride].y;
    return float2{float(bias), float(log_rate)};
  };
  const int64_t pitch = int64_t{job.value_heads} * width, slice = threadIdx.x / width;
  sums[threadIdx.x] = sum_of(
      job.parameter_sums + slice * pitch + head * width + threadIdx.x % width,
      ceil_div((job.counted ? *job.counted : job.stretches) - slice, slices), slices * pitch);
  __syncthreads();
  const Gradients& to = job.grads;
  if (threadIdx.x < width) {
    const float2 sum = sums[threadIdx.x] = sum_of(sums + threadIdx.x, slices, width);
    if (to.gate_bias && !job.gate_per_head && threadIdx.x < job.key_size) {
      store_any(to.gate_bias, to.gate_bias.offset(head, threadIdx.x), sum.x);
    }
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  const float2 sum = sum_of(sums, width, 1);
  if (to.gate_bias && job.gate_per_head)
    store_any(to.gate_bias, to.gate_bias.offset(head, 0), sum.x);
  if (to.log_rate) store_any(to.log_rate, to.log_rate.offset(head), sum.y);
}

}  // namespace

void sum_parameters(const Context& context, const Round& round, int width, int64_t stretches,
                    const uint32_t* counted) {
  launch(context, sum_stretches, {round.value_heads, kThreads},
         Job{round, width, stretches, counted});
}

}  // namespace polykern::kda
