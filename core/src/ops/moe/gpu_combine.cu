// A weighted gather. Forward, a thread takes one pack of a token, and sums it over the token's rows
// with several loads in flight. Backward, a group of lanes takes one choice: it owns that row of
// the gradient, and sums the weight's gradient by shuffles. Neither adds to memory.
#include "gpu/divisor.cuh"
#include "math/reductions.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/zero_rows.cuh"

namespace polykern::moe {
namespace {

struct Forward : Combination {
  gpu::WideDivisor packs;
  Faults faults;
  bool starts_early;  // Only a grid of one wave has a launch worth hiding.
};

template <class T, int Width>
__global__ __launch_bounds__(kThreads) void combine_kernel(const Forward call) {
  using Pack = gpu::Pack<T, Width>;
  int64_t token = gpu::thread_index();
  const int64_t column = call.packs.split_off(token) * Width;
  if (call.starts_early) gpu::wait_for_last_kernel();
  if (token >= call.tokens) return;

  constexpr int kBatch = 4;
  const T* y = call.y.at<T>(0, column);
  float sum[Width] = {};
  for (int first = 0; first < call.k; first += kBatch) {
    int64_t rows[kBatch];
    Pack packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      rows[i] = call.rows.integer(token, lesser(first + i, call.k - 1));
    bool live[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      live[i] = first + i < call.k && call.exists(rows[i]);
      if (live[i]) packs[i] = Pack::load(y + rows[i] * call.y.strides[0]);
    }
    // After the rows, so that no row's load waits for these.
    gpu::AnyFloat weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch && call.weights; ++i)
      weights[i] =
          gpu::AnyFloat(call.weights, call.weights.offset(token, lesser(first + i, call.k - 1)));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float weight = call.weights ? weights[i].value(call.weights.dtype) : 1, values[Width];
      if (!live[i] || !call.counts(weight)) continue;
      packs[i].unpack(values);
#pragma unroll
      for (int c = 0; c < Width; ++c) sum[c] = fmaf(weight, values[c], sum[c]);
    }
  }
  Pack::of(sum).store(call.out.at<T>(token, column));

  // The token's first threads check a row each, since the loop above has no instruction to spare.
#pragma unroll 1
  for (int64_t choice = uint64_t(column) / Width; choice < call.k; choice += call.packs.value) {
    const int64_t row = call.rows.integer(token, choice);
    if (!call.exists(row) && row != -1) call.faults.report(Fault::row, row);
  }
}

void combine(const Combination& call, const Faults& faults, const Context& context) {
  if (!call.out) return;
  const int width = gpu::widest_pack({call.y, call.out}, call.width);
  const int64_t blocks = ceil_div(call.tokens * (call.width / width), kThreads);
  const Forward forward{call, gpu::WideDivisor(call.width / width), faults,
                        blocks <= gpu::multiprocessor_count()};
  gpu::with_float_pack(call.y.dtype, width, [&]<class T, class Width>(T, Width) {
    (forward.starts_early ? gpu::launch_dependent<Forward>
                          : gpu::launch<Forward>)(context, combine_kernel<T, Width::value>,
                                                  {blocks, kThreads}, forward);
  });
}

struct Backward : Combination {
  Strided<2> grad_y, grad_weights;
  int* used;  // [rows]
  gpu::WideDivisor choices;
  Faults faults;
  int lanes;  // In a group: a power of two.
};

template <class T, int Width>
__global__ __launch_bounds__(kThreads) void combine_backward_kernel(const Backward call) {
  using Pack = gpu::Pack<T, Width>;
  const int lane = threadIdx.x & (call.lanes - 1);
  int64_t token = gpu::thread_index() >> gpu::count_lanes(call.lanes - 1);
  const int choice = call.choices.split_off(token);
  const bool inside = token < call.tokens;
  const int64_t row = inside ? call.rows.integer(token, choice) : -1;
  float weight =
      inside && call.weights ? gpu::load_any(call.weights, call.weights.offset(token, choice)) : 1;
  const bool counted = call.exists(row) && call.counts(weight);
  if (!call.exists(row) && row != -1) call.faults.report(Fault::row, row);
  const int earlier_uses = counted && lane == 0 ? atomicAdd(call.used + row, 1) : 0;

  constexpr int kBatch = 4;
  const int64_t width = call.exists(row) ? call.width : 0, step = call.lanes * Width;
  float dot = 0;
  for (int64_t first = lane * Width; first < width; first += kBatch * step) {
    Pack grads[kBatch], ys[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step >= width) break;
      grads[i] = Pack::load(call.out.at<T>(token, first + i * step));
      if (call.weights) ys[i] = Pack::load(call.y.at<T>(row, first + i * step));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step >= width) break;
      float grad[Width], y[Width];
      grads[i].unpack(grad);
      ys[i].unpack(y);
#pragma unroll
      for (int c = 0; c < Width; ++c) {
        dot = fmaf(grad[c], y[c], dot);
        grad[c] *= weight;
      }
      if (counted) Pack::of(grad).store(call.grad_y.at<T>(row, first + i * step));
    }
  }

  if (earlier_uses) call.faults.report(Fault::shared_row, row);
  dot = gpu::wave_sum(dot, call.lanes);
  if (inside && lane == 0 && call.grad_weights) {
    gpu::store_any(call.grad_weights, call.grad_weights.offset(token, choice),
                   call.weight_grad(dot, counted));
  }
}

struct IsUnused {
  const int* used;
  __device__ bool operator()(int64_t row) const { return !used[row]; }
};

struct CheckedGateGrads : GateGrads {
  Faults faults;
};

/// A wave zeroes a token's gradients, and then fills in those of its choices.
__global__ __launch_bounds__(kThreads) void gate_grads_kernel(const CheckedGateGrads call) {
  const int64_t token = gpu::thread_index() / gpu::kWaveSize;
  if (token >= call.tokens) return;
  for (int expert = gpu::lane_index(); expert < call.num_experts; expert += gpu::kWaveSize) {
    gpu::store_any(call.grad_gates, call.grad_gates.offset(token, expert), 0);
  }
  gpu::sync_wave();
  for (int choice = gpu::lane_index(); call.grad_weights && choice < call.k;
       choice += gpu::kWaveSize) {
    const int64_t expert = call.experts.integer(token, choice);
    if (expert < -1 || expert >= call.num_experts) call.faults.report(Fault::expert, expert);
    if (expert < 0 || expert >= call.num_experts || call.rows.integer(token, choice) < 0) continue;
    if (call.positive_only &&
        !(gpu::load_any(call.weights, call.weights.offset(token, choice)) > 0))
      continue;
    gpu::store_any(call.grad_gates, call.grad_gates.offset(token, expert),
                   gpu::load_any(call.grad_weights, call.grad_weights.offset(token, choice)));
  }
}

}  // namespace

void combine_gpu(const MoeCombine& op, const Context& context, Workspace& workspace) {
  if (!workspace.counting())
    combine(Combination(op, op.out), Faults::of<MoeCombine>(context), context);
}

void dispatch_backward_gpu(const MoeDispatchBackward& op, const Context& context,
                           Workspace& workspace) {
  if (workspace.counting()) return;
  const CheckedGateGrads gates{GateGrads(op), Faults::of<MoeDispatchBackward>(context)};
  combine(Combination(op), gates.faults, context);
  gpu::launch(context, gate_grads_kernel,
              {ceil_div(gates.tokens * gpu::kWaveSize, kThreads), kThreads}, gates);
}

void combine_backward_gpu(const MoeCombineBackward& op, const Context& context,
                          Workspace& workspace) {
  const Combination combination(op, op.grad_out);
  Backward call{combination,
                op.grad_y,
                op.grad_weights,
                workspace.take<int>(combination.y_rows),
                gpu::WideDivisor(combination.k),
                Faults::of<MoeCombineBackward>(context)};
  if (workspace.counting()) return;

  const int width = gpu::widest_pack({call.y, call.out, call.grad_y}, call.width);
  call.lanes = gpu::lanes_for(call.width / width / 2, gpu::kWaveSize);
  gpu::fill_bytes(context, call.used, 0, call.y_rows * sizeof(int));
  gpu::with_float_pack(call.y.dtype, width, [&]<class T, class Width>(T, Width) {
    gpu::launch(context, combine_backward_kernel<T, Width::value>,
                {ceil_div(call.tokens * call.k * call.lanes, kThreads), kThreads}, call);
  });
  zero_rows(context, call.grad_y, call.y_rows, call.width, IsUnused{call.used});
}

}  // namespace polykern::moe
