// The layer follows SonicMoE. Only the pre-activation is kept for the backward pass, which finds
// the routing weights' gradients from the narrow hidden values, and not from the experts' results.
#include "ops/experts/schedule.h"

#include <limits>

namespace polykern::experts {

Stack::Stack(const TensorView& stack, const TensorView& scale)
    : values(stack),
      scale(scale.rank == 3 ? Strided<3>(scale) : Strided<2>(scale).unsqueezed(2)),
      rows(stack.size(1)),
      size(stack.size(2) * (1 + nibbles())),
      group(scale.rank == 3 && scale.size(2) > 1 ? size / scale.size(2) : 0) {}

namespace {

Rows rows_of(const TensorView& matrix) {
  return {matrix, int(matrix.size(0)), int(matrix.size(1))};
}

TensorView take(const Device& device, DType dtype, std::initializer_list<int64_t> shape) {
  TensorView view(nullptr, dtype, shape, device.context.device);
  view.data = device.workspace.take<char>(view.elements() * size_of(dtype));
  return view;
}

/// Whether a stack's memory could hold so many elements instead, from an aligned start.
bool has_room(const TensorView& stack, int64_t elements) {
  const int64_t rows = stack.size(1), size = stack.size(2);
  const bool is_dense =
      stack.stride(0) == rows * size && ((stack.stride(1) == size && stack.stride(2) == 1) ||
                                         (stack.stride(1) == 1 && stack.stride(2) == rows));
  return is_dense && stack.elements() >= elements &&
         reinterpret_cast<uintptr_t>(stack.data) % 16 == 0;
}

int32_t* integers(const TensorView& view) { return static_cast<int32_t*>(view.data); }

/// For the steps that need no workspace.
template <class Pass>
void run_step(const Device& device, void (*step)(const Pass&, const Context&), const Pass& pass) {
  if (!device.workspace.counting()) step(pass, device.context);
}

void multiply(const Device& device, const Product& product) {
  device.steps.multiply(product, device.context, device.workspace);
}

void find_stack_gradient(const Device& device, const Groups& groups, Rows left, Rows right,
                         const TensorView& gradient) {
  Strided<3> out(gradient);
  // Kernels write whole rows fastest.
  if (out.strides[1] == 1) std::swap(left, right), std::swap(out.strides[1], out.strides[2]);
  device.steps.find_stack_gradient({groups, left, right, out}, device.context, device.workspace);
}

Groups read_groups(const GroupedMatmulInputs& op, const TensorView& result, const Device& device) {
  const int count = op.weights.size(0), rows = op.x.size(0);
  int32_t* offsets = device.workspace.take<int32_t>(count + 1);
  run_step(device, device.steps.group,
           {op.offsets, offsets, count, rows, result, int(result.size(1)), device.faults});
  return {offsets, count, rows};
}

/// The choices, sorted by expert, and the steps that both passes take with them.
class Layer {
 public:
  /// What no choice writes of a contiguous `preactivation` is zeroed.
  Layer(const MoeExpertsInputs& op, const TensorView& preactivation, const Device& device)
      : op_(op), device_(device) {
    const int count = op.gate_up.size(0), total = op.experts.elements(), k = op.experts.size(1);
    rows = take(device, DType::int32, {op.x.size(0), k});
    const TensorView offsets = take(device, DType::int32, {count + 1});
    groups = {integers(offsets), count, total};
    sources = {device.workspace.take<int32_t>(total), device.workspace.take<int32_t>(total),
               op.weights, k};
    const int size = op.gate_up.size(1);
    const TensorView zeroed =
        preactivation ? TensorView(preactivation.data, op.x.dtype, {total, size}) : TensorView();
    device.steps.sort(
        {{op.x, op.experts, count, {}, {}, rows, offsets}, sources, zeroed, size, device.faults},
        device.context, device.workspace);
  }

  TensorView rows;
  Groups groups;
  Sources sources;

  TensorView take_rows(int64_t size) const {
    return take(device_, op_.x.dtype, {groups.most_rows, size});
  }

  /// The tokens' rows in sorted order. A device that copies them puts them in `spare`.
  Rows sorted(const TensorView& tokens, const TensorView& spare) const {
    Rows picked = rows_of(tokens);
    picked.picks = sources.tokens;
    if (!device_.steps.gather) return picked;
    if (!device_.workspace.counting()) device_.steps.gather(groups, picked, spare, device_.context);
    return rows_of(spare);
  }

  Product gated(Product product, Epilogue epilogue, const TensorView& preactivation) const {
    product.epilogue = epilogue;
    product.gate = {Activation{op_.activation}, op_.interleaved, op_.alpha, op_.up_offset,
                    op_.limit.value_or(std::numeric_limits<double>::infinity())};
    product.sources = sources;
    product.preactivation = preactivation;
    return product;
  }

  void find_hidden(const TensorView& hidden, const TensorView& preactivation,
                   const TensorView& spare) const {
    const Product product{groups, sorted(op_.x, spare), {op_.gate_up, op_.gate_up_scale}, false,
                          hidden, op_.gate_up_bias};
    multiply(device_, gated(product, Epilogue::gate, preactivation));
  }

  void combine(const TensorView& results, const TensorView& weights, const TensorView& out) const {
    device_.steps.combine({{results, weights, rows}, out}, device_.context, device_.workspace);
  }

 private:
  const MoeExpertsInputs& op_;
  const Device& device_;
};

}  // namespace

void run(const GroupedMatmul& op, const Device& device) {
  const Groups groups = read_groups(op, op.y, device);
  multiply(device, {groups, rows_of(op.x), {op.weights, op.scale}, false, op.y});
}

void run(const GroupedMatmulBackward& op, const Device& device) {
  const Groups groups = read_groups(op, op.grad_x, device);
  multiply(device, {groups, rows_of(op.grad_y), {op.weights, op.scale}, true, op.grad_x});
  if (op.grad_weights && op.weights_need_grad && !op.scale)
    find_stack_gradient(device, groups, rows_of(op.grad_y), rows_of(op.x), op.grad_weights);
}

void run(const MoeExperts& op, const Device& device) {
  const TensorView kept = op.for_backward ? TensorView(op.preactivation) : TensorView();
  const Layer layer(op, kept, device);
  const TensorView hidden = layer.take_rows(op.gate_up.size(1) / 2);
  const TensorView results = layer.take_rows(op.x.size(1));
  layer.find_hidden(hidden, kept, results);
  multiply(device,
           {layer.groups, rows_of(hidden), {op.down, op.down_scale}, false, results, op.down_bias});
  layer.combine(results, op.weights, op.out);
}

void run(const MoeExpertsBackward& op, const Device& device) {
  const Steps& steps = device.steps;
  const Layer layer(op, {}, device);
  const Groups& groups = layer.groups;
  const int64_t size = op.x.size(1), width = op.gate_up.size(1) / 2;
  const int tokens = op.x.size(0), k = op.experts.size(1), spans = ceil_div(width, kDotSpan);

  // The narrow rows are used up before the wide ones are written, unless those hold a gather.
  const bool shares = !steps.gather && width <= size;
  // The gradient of `gate_up` comes last, so until then its memory can hold the wide rows.
  const bool finds_gate_up = op.grad_gate_up && op.gate_up_needs_grad && !op.gate_up_scale;
  const bool borrows =
      finds_gate_up && !steps.gather && has_room(op.grad_gate_up, groups.most_rows * size);
  const TensorView wide = borrows ? TensorView(op.grad_gate_up.data, op.x.dtype,
                                               {groups.most_rows, size}, device.context.device)
                                  : layer.take_rows(size);
  const TensorView grad_both = layer.take_rows(2 * width);
  const TensorView narrow = shares ? TensorView(wide.data, wide.dtype, {groups.most_rows, width})
                                   : layer.take_rows(width);
  TensorView preactivation = op.preactivation;
  if (!preactivation) {
    preactivation = take(device, op.x.dtype, {tokens, k, 2 * width});
    layer.find_hidden(narrow, preactivation, wide);
  }

  const Rows grad_out = layer.sorted(op.grad_out, wide);
  const bool finds_down = op.grad_down && op.down_needs_grad && !op.down_scale;
  Product through_down = layer.gated({groups, grad_out, {op.down, op.down_scale}, true, grad_both},
                                     Epilogue::gate_backward, preactivation);
  if (finds_down) through_down.weighted = narrow;
  through_down.dots = take(device, op.x.dtype == DType::float64 ? DType::float64 : DType::float32,
                           {groups.most_rows, spans})
                          .data;
  multiply(device, through_down);
  run_step(device, steps.find_weight_gradients,
           {integers(layer.rows), tokens, k, spans, through_down.dots, rows_of(op.grad_out),
            op.experts, op.down_bias, op.grad_weights});
  if (finds_down) find_stack_gradient(device, groups, grad_out, rows_of(narrow), op.grad_down);
  if (op.grad_down_bias) {
    run_step(device, steps.find_bias_gradient,
             {groups, grad_out, op.grad_down_bias, true, layer.sources});
  }

  if (op.grad_gate_up_bias)
    run_step(device, steps.find_bias_gradient, {groups, rows_of(grad_both), op.grad_gate_up_bias});
  multiply(device, {groups, rows_of(grad_both), {op.gate_up, op.gate_up_scale}, true, wide});
  layer.combine(wide, {}, op.grad_x);
  if (finds_gate_up) {
    find_stack_gradient(device, groups, rows_of(grad_both), layer.sorted(op.x, wide),
                        op.grad_gate_up);
  }
}

}  // namespace polykern::experts
