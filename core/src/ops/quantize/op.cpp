#include <algorithm>
#include <cmath>

#include "ops/quantize/repacking.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

bool is_group_size(int64_t size) { return size == 32 || size == 64 || size == 128; }

void check_group_size(const std::optional<int64_t>& size, const Checks& checks) {
  if (size && !is_group_size(*size)) checks.fail(&size, "must be 32, 64, 128 or None, got ", *size);
}

void check_bits(const int64_t& bits, const Checks& checks) {
  if (bits != 4 && bits != 8) checks.fail(&bits, "must be 4 or 8, got ", bits);
}

void check_plain_layout(const TensorView& view, int64_t bits, int64_t channels, int64_t size,
                        const Checks& checks) {
  checks.dense(view, bits == 8 ? DType::int8 : DType::uint8, {channels, size * bits / 8},
               bits == 8 ? "[N,K]" : "[N,K/2]");
}

bool leads_alike(const TensorView& view, const TensorView& model) {
  return std::equal(model.shape, model.shape + model.rank - 1, view.shape);
}

template <class Op, class Pass>
struct Entries {
  template <Isa isa>
  static void cpu(const Op& op, const Context& context, Workspace& workspace) {
    if (!workspace.counting()) quantize::run_cpu<isa>(Pass(op), context);
  }

  static void gpu(const Op& op, const Context& context, Workspace& workspace) {
    if (!workspace.counting()) quantize::run_gpu(Pass(op), context);
  }

  static Kernels<Op> all() {
    static constexpr Kernel<Op> table[] = {POLYKERN_GPU_KERNEL("gpu_rows", nullptr, gpu)
                                               POLYKERN_CPU_KERNELS(cpu)};
    return table;
  }
};

}  // namespace

void quantize::check_rows_like(const TensorView& view, const TensorView& model, int64_t size,
                               const Checks& checks) {
  if (view.rank != model.rank || !leads_alike(view, model) || view.size(-1) != size) {
    checks.fail(&view, "must have shape ", shape_of(model), " with a last axis of ", size, ", got ",
                shape_of(view));
  }
  checks.contiguous(view);
}

void quantize::check_row_scale(const TensorView& scale, const std::optional<double>& fixed,
                               const TensorView& x, const Checks& checks) {
  if (fixed && !(*fixed >= 0 && std::isfinite(static_cast<float>(*fixed))))
    checks.fail(&scale, "must be finite and at least 0, got ", *fixed);
  if (!scale) return;
  if (fixed) checks.fail(&scale, "must be a number or a tensor, got both");
  checks.floating(scale);
  const bool ranked = scale.rank == x.rank - 1 || (scale.rank == x.rank && scale.size(-1) == 1);
  if (scale.elements() != 1 && !(ranked && leads_alike(scale, x))) {
    checks.fail(&scale, "must hold one number, or one for each row of ", shape_of(x), ", got ",
                shape_of(scale));
  }
}

int64_t quantize::check_weight(const QuantizedWeight& weight, const Checks& checks) {
  const TensorView &q = weight.qweight, &scale = weight.scale;
  if (q.dtype != DType::int8 && q.dtype != DType::uint8)
    checks.fail<TypeError>(&q, "must be int8, or uint8 for 4 bits, got ", q.dtype);
  checks.rank(q, 2, 2, "[N,K], or [N,K/2] for 4 bits");
  checks.dtype(scale, DType::float32);
  const int64_t size = q.size(1) * (q.dtype == DType::uint8 ? 2 : 1), groups = scale.size(-1);
  const bool grouped =
      groups == 1 || (groups ? size % groups == 0 && is_group_size(size / groups) : size == 0);
  if ((scale.rank != 1 && !(scale.rank == 2 && grouped)) || scale.size(0) != q.size(0)) {
    checks.fail(&scale, "must have shape [N] or [N,K/group_size], with N = ", q.size(0),
                ", K = ", size, " and groups of 32, 64 or 128, got ", shape_of(scale));
  }
  return size;
}

template <>
void check(const Quantize& op, Checks& checks) {
  checks.floating(op.x);
  checks.rank(op.x, 1, TensorView::kMaxRank, "[...,K]");
  quantize::check_row_scale(op.scale, op.fixed_scale, op.x, checks);
  checks.between(&op.rounding, op.rounding, 0, 2);
  checks.together(op.shift, op.smooth);
  for (const OptionalInput* view : {&op.shift, &op.smooth}) {
    checks.floating(*view);
    checks.shape(*view, {op.x.size(-1)}, "[K]");
  }
  checks.between(&op.least, op.least, -128, 0);
  checks.between(&op.most, op.most, 1, 127);
  checks.dtype(op.q, DType::int8);
  checks.dtype(op.used_scale, DType::float32);
  quantize::check_rows_like(op.q, op.x, op.x.size(-1), checks);
  quantize::check_rows_like(op.used_scale, op.x, 1, checks);
}

template <>
void check(const Dequantize& op, Checks& checks) {
  if (op.q.dtype != DType::int8 && op.q.dtype != DType::int32)
    checks.fail<TypeError>(&op.q, "must be int8 or int32, got ", op.q.dtype);
  checks.rank(op.q, 1, TensorView::kMaxRank, "[...,K]");
  checks.floating(op.scale);
  if (op.by_column) checks.shape(op.scale, {op.q.size(-1)}, "[K]");
  if (!op.by_column) quantize::check_row_scale(op.scale, {}, op.q, checks);
  checks.floating(op.out);
  quantize::check_rows_like(op.out, op.q, op.q.size(-1), checks);
}

template <>
void check(const QuantizeWeight& op, Checks& checks) {
  checks.floating(op.weight);
  checks.rank(op.weight, 2, 2, "[N,K]");
  check_bits(op.bits, checks);
  check_group_size(op.group_size, checks);
  checks.between(&op.rounding, op.rounding, 0, 2);
  const int64_t channels = op.weight.size(0), size = op.weight.size(1);
  if (op.bits == 4 && size % 2)
    checks.fail(&op.weight, "must have an even K for 4 bits, got ", size);
  if (op.group_size && size % *op.group_size && !op.lenient)
    checks.fail(&op.group_size, "must divide K = ", size, ", got ", *op.group_size);
  check_plain_layout(op.qweight, op.bits, channels, size, checks);
  checks.floating(op.scale);
  if (!op.group_size) return checks.dense(op.scale, op.scale.dtype, {channels}, "[N]");
  checks.dense(op.scale, op.scale.dtype, {channels, ceil_div(size, *op.group_size)}, "[N,groups]");
}

template <>
void check(const DequantizeWeight& op, Checks& checks) {
  const int64_t size = quantize::check_weight(op, checks);
  checks.floating(op.weight);
  quantize::check_rows_like(op.weight, op.qweight, size, checks);
}

template <>
void check(const RepackWeight& op, Checks& checks) {
  check_bits(op.bits, checks);
  checks.rank(op.weight, 2, 2, "[N,K]");
  const int64_t per_byte = 8 / op.bits;
  const int64_t channels = op.weight.size(0) * (op.interleave ? 1 : per_byte),
                size = op.weight.size(1) * (op.interleave ? per_byte : 1);
  const int64_t step = op.sm_70 ? 2 : 64;
  if (channels % 16 || size % step) {
    checks.fail(&op.weight, "must have an N that 16 divides and a K that ", step,
                " divides, got N = ", channels, " and K = ", size);
  }
  const TensorView &weight = op.weight, &repacked = op.repacked;
  check_plain_layout(op.interleave ? weight : repacked, op.bits, channels, size, checks);
  checks.dense(op.interleave ? repacked : weight, DType::int8, {channels / per_byte, size},
               "[N bits / 8, K]");
}

#define POLYKERN_QUANTIZER(Op, Pass)           \
  template <>                                  \
  Kernels<Op> kernels() {                      \
    return Entries<Op, quantize::Pass>::all(); \
  }                                            \
  template class Plan<Op>

POLYKERN_QUANTIZER(Quantize, Quantizing);
POLYKERN_QUANTIZER(QuantizeWeight, Quantizing);
POLYKERN_QUANTIZER(Dequantize, Dequantizing);
POLYKERN_QUANTIZER(DequantizeWeight, Dequantizing);
POLYKERN_QUANTIZER(RepackWeight, Repacking);

}  // namespace polykern
