// The small kernels around the grouped GEMMs. Every sum has one owner and a fixed order.
#include "math/reductions.cuh"
#include "ops/experts/kernels.h"
#include "ops/moe/kernels.h"
#include "ops/moe/zero_rows.cuh"

namespace polykern::experts {
namespace {

using namespace gpu;
using moe::kThreads;

struct Inversion {
  int32_t* rows;
  int count;
  Sources sources;
};

/// A thread takes a choice.
__global__ void __launch_bounds__(kThreads) note_sources(const Inversion work) {
  const int64_t place = thread_index();
  const int row = place < work.count ? work.rows[place] : -1;
  if (row < 0) return;
  work.sources.tokens[row] = int(place) / work.sources.k;
  work.sources.choices[row] = int(place) % work.sources.k;
}

struct IsNoChoice {
  const int32_t* rows;
  __device__ bool operator()(int64_t place) const { return rows[place] < 0; }
};

constexpr int kFewChoices = 512;

struct FewChoices : Inversion {
  Strided<2> experts;
  int32_t* offsets;
  int num_experts;
  Faults faults;
};

/// A rank sort, in one launch. A thread counts the choices that come before one choice, or before
/// one expert's first.
__global__ void __launch_bounds__(kThreads) sort_few(const FewChoices work) {
  __shared__ int keys[kFewChoices];
  const int k = work.sources.k;
  let_next_kernel_start();
  wait_for_last_kernel();
  for (int place = threadIdx.x; place < work.count; place += kThreads) {
    const int64_t expert = work.experts.integer(place / k, place % k);
    const bool exists = expert >= 0 && expert < work.num_experts;
    if (!exists && expert != -1) work.faults.report(Fault::expert, expert);
    keys[place] = exists ? expert * kFewChoices + place : INT32_MAX;
  }
  __syncthreads();
  const int place = thread_index(), expert = place - work.count;
  if (expert > work.num_experts) return;
  const int key = expert < 0 ? keys[place] : expert * kFewChoices;
  int row = 0;
#pragma unroll 8
  for (int other = 0; other < work.count; ++other) row += keys[other] < key;
  if (expert >= 0) {
    work.offsets[expert] = row;
  } else if (key == INT32_MAX) {
    work.rows[place] = -1;
  } else {
    work.rows[place] = row;
    work.sources.tokens[row] = place / k, work.sources.choices[row] = place % k;
  }
}

void sort(const Sorting& pass, const Context& context, Workspace& workspace) {
  const MoePermute& placing = pass.placing;
  const Inversion work{static_cast<int32_t*>(placing.rows.data), int(placing.rows.elements()),
                       pass.sources};
  const bool few = work.count <= kFewChoices;
  if (!few) moe::permute_gpu_for(placing, pass.faults, context, workspace);
  if (workspace.counting()) return;
  if (few) {
    const int experts = placing.num_experts;
    launch_dependent(context, sort_few, {ceil_div(work.count + experts + 1, kThreads), kThreads},
                     FewChoices{work, placing.experts, static_cast<int32_t*>(placing.offsets.data),
                                experts, pass.faults});
  } else {
    launch(context, note_sources, {ceil_div(work.count, kThreads), kThreads}, work);
  }
  moe::zero_rows(context, pass.zeroed, work.count, pass.zeroed_size, IsNoChoice{work.rows});
}

/// One block. If any offset is bad, all groups are empty.
__global__ void __launch_bounds__(kThreads) copy_offsets(const Grouping pass) {
  __shared__ int any_bad;
  if (threadIdx.x == 0) any_bad = 0;
  __syncthreads();
  for (int i = threadIdx.x; i <= pass.count; i += kThreads) {
    const int64_t offset = pass.given.integer(i);
    if (i ? offset >= pass.given.integer(i - 1) && offset <= pass.most_rows : offset == 0) continue;
    if (atomicAdd(&any_bad, 1) == 0) pass.faults.report(Fault::offsets, offset);
  }
  __syncthreads();
  for (int i = threadIdx.x; i <= pass.count; i += kThreads)
    pass.offsets[i] = any_bad ? 0 : pass.given.integer(i);
}

struct IsAfter {
  const int32_t* end;
  __device__ bool operator()(int64_t row) const { return row >= *end; }
};

void group(const Grouping& pass, const Context& context) {
  launch(context, copy_offsets, {1, kThreads}, pass);
  moe::zero_rows(context, pass.zeroed, pass.most_rows, pass.zeroed_size,
                 IsAfter{pass.offsets + pass.count});
}

constexpr int kSumColumns = 32, kSumRows = kThreads / kSumColumns;

/// A block takes a few columns of one expert, and its threads every eighth row of one.
__global__ void __launch_bounds__(kThreads) sum_groups(const BiasGradient pass) {
  __shared__ double parts[kSumRows][kSumColumns];
  const Rows& rows = pass.rows;
  const int across = ceil_div(rows.size, kSumColumns), expert = blockIdx.x / across;
  const int lane = threadIdx.x % kSumColumns, part = threadIdx.x / kSumColumns;
  const int column = blockIdx.x % across * kSumColumns + lane;
  const int end = column < rows.size ? pass.groups.offsets[expert + 1] : 0;
  double sum = 0;
#pragma unroll 4
  for (int row = pass.groups.offsets[expert] + part; row < end; row += kSumRows) {
    const float weight =
        pass.weighted ? load_any(pass.sources.weights, pass.sources.weight_offset(row)) : 1;
    sum += weight * load_any(rows.elements, rows.offset(row) + rows.elements.offset(0, column));
  }
  parts[part][lane] = sum;
  __syncthreads();
  if (part > 0 || column >= rows.size) return;
  for (int i = 1; i < kSumRows; ++i) sum += parts[i][lane];
  store_any(pass.out, pass.out.offset(expert, column), sum);
}

void find_bias_gradient(const BiasGradient& pass, const Context& context) {
  launch(context, sum_groups, {pass.groups.count * ceil_div(pass.rows.size, kSumColumns), kThreads},
         pass);
}

struct DotSums : WeightGradients {
  int lanes;  ///< That share a choice: a power of two.
};

__global__ void __launch_bounds__(kThreads) sum_dots(const DotSums pass) {
  const int64_t place = thread_index() / pass.lanes;
  const int lane = threadIdx.x % pass.lanes;
  const bool inside = place < pass.tokens * pass.k;
  const int token = int(place) / pass.k, choice = int(place) % pass.k;
  const int64_t row = inside ? pass.rows[place] : -1;
  float sum = 0;
  if (row >= 0) {
    for (int span = lane; span < pass.spans; span += pass.lanes)
      sum += static_cast<const float*>(pass.dots)[row * pass.spans + span];
    const Strided<2>& grad_out = pass.grad_out.elements;
    const int64_t expert = pass.experts.integer(token, choice);
#pragma unroll 4
    for (int i = lane; i < (pass.bias ? pass.grad_out.size : 0); i += pass.lanes) {
      sum += load_any(grad_out, grad_out.offset(token, i)) *
             load_any(pass.bias, pass.bias.offset(expert, i));
    }
  }
  sum = wave_sum(sum, pass.lanes);
  if (inside && lane == 0) store_any(pass.out, pass.out.offset(token, choice), sum);
}

void find_weight_gradients(const WeightGradients& pass, const Context& context) {
  const DotSums work{pass, lanes_for(pass.bias ? pass.grad_out.size : pass.spans, kWaveSize)};
  launch(context, sum_dots,
         {ceil_div(int64_t{pass.tokens} * pass.k * work.lanes, kThreads), kThreads}, work);
}

}  // namespace

const Steps& portable_steps() {
  static const Steps steps{sort,
                           group,
                           nullptr,
                           multiply_portable,
                           find_stack_gradient_portable,
                           find_bias_gradient,
                           find_weight_gradients,
                           moe::combine_gpu};
  return steps;
}

}  // namespace polykern::experts
