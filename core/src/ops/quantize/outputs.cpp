#include "runtime/outputs.h"

#include "polykern/ops/quantize.h"

namespace polykern {
namespace {

void describe_codes(const Outputs& outputs, TensorView& codes, int64_t channels, int64_t size,
                    int64_t bits) {
  outputs.dense(codes, bits == 4 ? DType::uint8 : DType::int8,
                {channels, bits == 4 ? size / 2 : size});
}

}  // namespace

template <>
void describe_outputs(Quantize& op) {
  const Outputs outputs(op.x);
  outputs.rows_like(op.q, DType::int8, op.x, op.x.size(-1));
  outputs.rows_like(op.used_scale, DType::float32, op.x, 1);
}

template <>
void describe_outputs(Dequantize& op) {
  const Outputs outputs(op.q);
  outputs.rows_like(op.out, op.out.dtype, op.q, op.q.size(-1));
}

template <>
void describe_outputs(QuantizeWeight& op) {
  const Outputs outputs(op.weight);
  const int64_t channels = op.weight.size(-2), size = op.weight.size(-1);
  describe_codes(outputs, op.qweight, channels, size, op.bits);
  if (op.group_size.value_or(0) <= 0) return outputs.dense(op.scale, op.scale.dtype, {channels});
  outputs.dense(op.scale, op.scale.dtype,
                {channels, size / *op.group_size + (size % *op.group_size != 0)});
}

template <>
void describe_outputs(DequantizeWeight& op) {
  const Outputs outputs(op.qweight);
  outputs.rows_like(op.weight, op.weight.dtype, op.qweight, op.terms());
}

template <>
void describe_outputs(RepackWeight& op) {
  const Outputs outputs(op.weight);
  const int64_t rows = op.weight.size(-2), size = op.weight.size(-1),
                per_byte = op.bits == 4 ? 2 : 1;
  if (op.interleave)
    return outputs.dense(op.repacked, DType::int8, {rows / per_byte, size * per_byte});
  describe_codes(outputs, op.repacked, rows * per_byte, size, op.bits);
}

}  // namespace polykern
