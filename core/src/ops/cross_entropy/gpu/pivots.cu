// A softmax that makes no pass over the logits. bfloat16 has float32's range, so the GEMM can store
// each logit's exponential relative to the label's, which is a dot product that is known before.
// A row's gradient is then those exponentials times one factor, which goes to x and its gradient
// instead. In each kernel, a block takes a row.
#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "ops/cross_entropy/gpu/softmax.cuh"

namespace polykern::cross_entropy {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
/// This is a loss of 55. It leaves the factor and its products far inside float32's range.
constexpr float kLargestSum = 0x1p80f;

__device__ __forceinline__ bool counts(const Pivoted& work) {
  return work.first + blockIdx.x < work.tokens.survey->count;
}
__device__ __forceinline__ int64_t own_token(const Pivoted& work) {
  return work.tokens.listed[work.first + blockIdx.x];
}

__global__ void __launch_bounds__(kThreads) find_pivots(const POLYKERN_GRID_CONSTANT Pivoted work) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *work.overflowed = 0;
  if (!work.needed.holds()) return;
  const int64_t label = counts(work) ? work.tokens.label(own_token(work)) : 0;
  const bool is_bad = label < 0 || label >= work.weight.count;
  const BFloat16 *x = work.rows.at<BFloat16>(blockIdx.x),
                 *weight = work.weight.at<BFloat16>(is_bad ? 0 : label);
  float logit[] = {is_bad ? NAN : 0};
#pragma unroll 8
  for (int i = threadIdx.x; i < work.rows.size; i += kThreads)
    logit[0] += to_float(x[i]) * to_float(weight[i]);
  RowReducer().sum(logit);
  if (threadIdx.x == 0) work.pivots[blockIdx.x] = {logit[0], is_bad ? 0 : int(label)};
}

__global__ void __launch_bounds__(kThreads)
    sum_exponentials(const POLYKERN_GRID_CONSTANT Pivoted work) {
  if (!work.needed.holds()) return;
  const int spans = work.exponentials.size / gemm::kCenterSpan;
  float others[1] = {};
#pragma unroll 8
  for (int span = threadIdx.x; span < spans; span += kThreads)
    others[0] += work.sums[int64_t{blockIdx.x} * spans + span];
  RowReducer().sum(others);
  if (threadIdx.x > 0) return;

  const gemm::Pivot pivot = work.pivots[blockIdx.x];
  if (!(others[0] <= kLargestSum && fabsf(pivot.value) < INFINITY)) *work.overflowed = 1;
  work.factors[blockIdx.x] = 0;
  if (!counts(work)) return;
  if (work.losses) *work.losses.at<float>(own_token(work)) = log1pf(others[0]);
  // The label's gradient is its probability less 1, which this form finds without cancelling.
  round_into(work.exponentials.at<BFloat16>(blockIdx.x)[pivot.column], -others[0]);
  work.factors[blockIdx.x] = work.tokens.weight_of<Access>(own_token(work)) / (1 + others[0]);
}

__global__ void __launch_bounds__(kThreads)
    apply_factors(const POLYKERN_GRID_CONSTANT Pivoted work) {
  if (!work.needed.holds() || *work.overflowed) return;
  const float factor = work.factors[blockIdx.x];
  BFloat16* x = work.rows.at<BFloat16>(blockIdx.x);
  float* grad = work.grad_rows ? work.grad_rows.at<float>(blockIdx.x) : nullptr;
#pragma unroll 8
  for (int i = threadIdx.x; i < work.rows.size; i += kThreads) {
    round_into(x[i], to_float(x[i]) * factor);
    if (grad) grad[i] *= factor;
  }
}

template <void (*Kernel)(Pivoted)>
void for_each_row(const Pivoted& pass, const Context& context) {
  launch(context, Kernel, {pass.rows.count, kThreads}, pass);
}

}  // namespace

const PivotSteps& pivot_steps() {
  static const PivotSteps steps{for_each_row<find_pivots>, for_each_row<sum_exponentials>,
                                for_each_row<apply_factors>};
  return steps;
}

}  // namespace polykern::cross_entropy
