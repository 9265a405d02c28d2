// A weighted gather. Threads share out the tokens. A token's rows are distinct from every other's,
// so nothing is added to from two sides.
#include "cpu/vector.h"
#include "ops/moe/kernels.h"
#include "runtime/parallel.h"

namespace polykern::moe {
namespace {

using namespace cpu;

template <class T>
Real<T> weight_of(const Combination& call, int64_t token, int choice) {
  return call.weights ? load_one(call.weights, call.weights.offset(token, choice)) : 1;
}

template <class T>
void combine_token(const Combination& call, int64_t token) {
  const T* rows[kMoeMaxExperts];
  Real<T> weights[kMoeMaxExperts];
  int live = 0;
  for (int choice = 0; choice < call.k; ++choice) {
    const int64_t row = call.rows.integer(token, choice);
    weights[live] = weight_of<T>(call, token, choice);
    if (call.exists(row) && call.counts(weights[live])) rows[live++] = call.y.at<T>(row, 0);
  }

  const int64_t stride = call.y.inner_stride(), out_stride = call.out.inner_stride();
  T* out = call.out.at<T>(token, 0);
  for (int64_t column = 0, width = call.width; column < width; column += kLanes<T>) {
    const int lanes = lanes_for<T>(width - column);
    Vec<T> sum{};
    for (int i = 0; i < live; ++i)
      sum += weights[i] * load(rows[i] + column * stride, stride, lanes);
    store(out + column * out_stride, out_stride, lanes, sum);
  }
}

void combine(const Combination& call, const Context& context) {
  with_float_type(call.y.dtype, [&]<class T>(T) {
    parallel_ranges(context, call.tokens, (call.k + 1) * call.width,
                    [&](int64_t token, int64_t end) {
                      for (; token < end; ++token) combine_token<T>(call, token);
                    });
  });
}

/// Writes the row's gradient if the choice counts, and returns the weight's.
template <class T>
Real<T> choice_backward(const Combination& call, int64_t token, int choice,
                        const Strided<2>& grad_y, bool* used) {
  const int64_t row = call.rows.integer(token, choice);
  if (!call.exists(row)) return 0;
  Real<T> weight = weight_of<T>(call, token, choice);
  const bool counted = call.counts(weight);
  if (counted) used[row] = true;

  const int64_t stride = call.y.inner_stride(), grad_stride = call.out.inner_stride();
  const T *y = call.y.at<T>(row, 0), *grad_out = call.out.at<T>(token, 0);
  Vec<T> dot{};
  for (int64_t column = 0, width = call.width; column < width; column += kLanes<T>) {
    const int lanes = lanes_for<T>(width - column);
    const Vec<T> grad = load(grad_out + column * grad_stride, grad_stride, lanes);
    if (call.weights) dot += grad * load(y + column * stride, stride, lanes);
    if (counted) store(grad_y.at<T>(row, 0) + column, 1, lanes, weight * grad);
  }
  return call.weight_grad(sum_of_lanes(dot), counted);
}

void scatter_gate_grads(const GateGrads& call, int64_t token) {
  const int64_t row_bytes = call.num_experts * size_of(call.grad_gates.dtype);
  std::memset(static_cast<char*>(call.grad_gates.data) + token * row_bytes, 0, row_bytes);
  for (int choice = 0; call.grad_weights && choice < call.k; ++choice) {
    const int64_t expert = call.experts.integer(token, choice);
    if (expert < 0 || call.rows.integer(token, choice) < 0) continue;
    if (call.positive_only && !(load_one(call.weights, call.weights.offset(token, choice)) > 0))
      continue;
    store_one(call.grad_gates, call.grad_gates.offset(token, expert),
              load_one(call.grad_weights, call.grad_weights.offset(token, choice)));
  }
}

}  // namespace

template <Isa>
void combine_cpu(const MoeCombine& op, const Context& context, Workspace& workspace) {
  if (!workspace.counting()) combine(Combination(op, op.out), context);
}

template <Isa>
void dispatch_backward_cpu(const MoeDispatchBackward& op, const Context& context,
                           Workspace& workspace) {
  if (workspace.counting()) return;
  combine(Combination(op), context);
  const GateGrads gates(op);
  if (!gates.grad_gates) return;
  parallel_ranges(context, gates.tokens, gates.num_experts, [&](int64_t token, int64_t end) {
    for (; token < end; ++token) scatter_gate_grads(gates, token);
  });
}

template <Isa>
void combine_backward_cpu(const MoeCombineBackward& op, const Context& context,
                          Workspace& workspace) {
  const Combination call(op, op.grad_out);
  bool* used = workspace.take<bool>(call.y_rows);
  if (workspace.counting()) return;
  for (int64_t row = 0; row < call.y_rows; ++row) used[row] = false;

  const Strided<2> grad_y(op.grad_y), grad_weights(op.grad_weights);
  with_float_type(call.y.dtype, [&]<class T>(T) {
    parallel_ranges(context, call.tokens, 2 * call.k * call.width, [&](int64_t token, int64_t end) {
      for (; token < end; ++token) {
        for (int choice = 0; choice < call.k; ++choice) {
          const Real<T> grad = choice_backward<T>(call, token, choice, grad_y, used);
          if (grad_weights) store_one(grad_weights, grad_weights.offset(token, choice), grad);
        }
      }
    });
    if (!grad_y) return;
    parallel_ranges(context, call.y_rows, call.width / 4, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        if (!used[row]) std::memset(grad_y.at<T>(row, 0), 0, call.width * sizeof(T));
      }
    });
  });
}

template void combine_cpu<kIsa>(const MoeCombine&, const Context&, Workspace&);
template void dispatch_backward_cpu<kIsa>(const MoeDispatchBackward&, const Context&, Workspace&);
template void combine_backward_cpu<kIsa>(const MoeCombineBackward&, const Context&, Workspace&);

}  // namespace polykern::moe
