#include <algorithm>
#include <cmath>

#include "ops/quantize/checks.h"
#include "ops/quantize/repacking.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

bool leads_alike(const TensorView& view, const TensorView& model) {
  return std::equal(model.shape, model.shape + model.rank - 1, view.shape);
}

}  // namespace

void quantize::check_row_scale(const TensorView& scale, const std::optional<double>& fixed,
                               const TensorView& x, const Checks& checks) {
  if (fixed && !(*fixed >= 0 && std::isfinite(static_cast<float>(*fixed))))
    checks.fail(&scale, "must be finite and at least 0, got ", *fixed);
  if (!scale) return;
  if (fixed) checks.fail(&scale, "must be a number or a tensor, got both");
  const bool ranked = scale.rank == x.rank - 1 || (scale.rank == x.rank && scale.size(-1) == 1);
  if (scale.elements() != 1 && !(ranked && leads_alike(scale, x))) {
    checks.fail(&scale, "must hold one number, or one for each row of ", shape_of(x), ", got ",
                shape_of(scale));
  }
}

bool quantize::takes_groups(int64_t size, int64_t groups) {
  return groups == 1 || std::ranges::any_of(kGroupSizes, [&](int64_t group) {
           return size % group == 0 && size / group == groups;
         });
}

void quantize::check_groups(const QuantizedWeight& weight, const Checks& checks) {
  const TensorView &q = weight.qweight, &scale = weight.scale;
  const int64_t size = weight.terms();
  const bool grouped = takes_groups(size, scale.size(-1));
  if ((scale.rank != 1 && !(scale.rank == 2 && grouped)) || scale.size(0) != q.size(0)) {
    checks.fail(&scale, "must have shape [N] or [N,K/group_size], with N = ", q.size(0),
                ", K = ", size, " and groups of 32, 64 or 128, got ", shape_of(scale));
  }
}

template <>
void check(const Quantize& op, Checks& checks) {
  quantize::check_row_scale(op.scale, op.fixed_scale, op.x, checks);
}

template <>
void check(const Dequantize& op, Checks& checks) {
  if (!op.by_column) quantize::check_row_scale(op.scale, {}, op.q, checks);
}

template <>
void check(const QuantizeWeight&, Checks&) {}

template <>
void check(const DequantizeWeight& op, Checks& checks) {
  quantize::check_groups(op, checks);
}

template <>
void check(const RepackWeight&, Checks&) {}

#define POLYKERN_QUANTIZER(Op, Pass) \
  POLYKERN_PASS(Op, quantize::Pass); \
  POLYKERN_PLAN(Op, "gpu_rows", quantize::run_gpu, quantize::run_cpu)

POLYKERN_QUANTIZER(Quantize, Quantizing);
POLYKERN_QUANTIZER(QuantizeWeight, Quantizing);
POLYKERN_QUANTIZER(Dequantize, Dequantizing);
POLYKERN_QUANTIZER(DequantizeWeight, Dequantizing);
POLYKERN_QUANTIZER(RepackWeight, Repacking);

}  // namespace polykern
