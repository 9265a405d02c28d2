#include "ops/quantize/kernels.h"

namespace polykern::quantize {
namespace {

RowsView scale_rows(const TensorView& scale) {
  return scale.rank == 2 ? RowsView(scale) : RowsView::column(scale);
}

}  // namespace

Quantized::Quantized(const RowsView& q, const RowsView& scale, int64_t group)
    : q(q),
      scale(scale),
      size(q.size * (1 + nibbles())),
      group(group ? group : greater<int64_t>(size, 1)) {}

Quantized::Quantized(const Dequantize& op)
    : Quantized(RowsView(op.q), op.by_column ? RowsView(op.scale) : RowsView::column(op.scale),
                op.by_column) {}

Quantized::Quantized(const QuantizedWeight& weight)
    : Quantized(RowsView(weight.qweight), scale_rows(weight.scale), 0) {
  if (scale.size > 1) group = size / scale.size;
}

Quantizing::Quantizing(const TensorView& x, const Quantized& to, const TensorView& scale,
                       std::optional<double> fixed_scale)
    : x(x),
      to(to),
      given_scale(RowsView::column(scale)),
      has_fixed_scale(fixed_scale),
      fixed_scale(fixed_scale.value_or(0)) {}

Quantizing::Quantizing(const Quantize& op)
    : Quantizing(op.x, {RowsView(op.q), RowsView(op.used_scale), 0}, op.scale, op.fixed_scale) {
  rounding = Rounding{op.rounding};
  shift = op.shift;
  smooth = op.smooth;
  multiply = op.multiply;
  least = op.least;
  most = op.most;
}

Quantizing::Quantizing(const QuantizeWeight& op)
    : Quantizing(op.weight, {RowsView(op.qweight), scale_rows(op.scale), op.group_size.value_or(0)},
                 {}, {}) {
  rounding = Rounding{op.rounding};
  saturate = op.lenient;
  if (op.bits == 4) least = -7, most = 7;
}

}  // namespace polykern::quantize
