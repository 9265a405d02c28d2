#include "ops/quantize/checks.h"

namespace polykern {

quantize::WeightSizes quantize::declare_weight(const QuantizedWeight& weight,
                                               Declaration& declare) {
  const Size N("N"), bytes("K");
  declare.tensor(weight.qweight, {DType::int8, DType::uint8}, {N, bytes})
      .spelled("[N,K], or [N,K/2] for 4 bits");
  declare.tensor(weight.scale, DType::float32);
  return {N, Size("K", either(dtype_of(weight.qweight) == DType::uint8, bytes * 2, bytes))};
}

POLYKERN_DECLARE(Quantize) {
  const Size K("K");
  declare.tensor(op.x, kFloat, {leading(op.x), K});
  declare.tensor(op.scale, kFloat);
  declare.between(op.rounding, int64_t(Rounding::even), int64_t(Rounding::outward));
  declare.together(op.shift, op.smooth);
  declare.tensor(op.shift, kFloat, {K});
  declare.tensor(op.smooth, kFloat, {K});
  declare.between(op.least, -128, 0);
  declare.between(op.most, 1, 127);
  declare.tensor(op.q, DType::int8, {leading(op.x), K}).contiguous();
  declare.tensor(op.used_scale, DType::float32, {leading(op.x), 1}).contiguous();
}

POLYKERN_DECLARE(Dequantize) {
  const Size K("K");
  declare.tensor(op.q, {DType::int8, DType::int32}, {leading(op.q), K});
  declare.tensor(op.scale, kFloat);
  declare.tensor(op.scale, kFloat, {K}).only_if(field(op.by_column));
  declare.tensor(op.out, kFloat, {leading(op.q), K}).contiguous();
}

POLYKERN_DECLARE(QuantizeWeight) {
  const Size N("N"), K("K");
  const Expression nibbles = field(op.bits) == 4, group = field(op.group_size);
  const Expression grouped = given(op.group_size);
  declare.tensor(op.weight, kFloat, {N, K});
  declare.one_of(op.bits, {4, 8});
  declare.one_of(op.group_size, quantize::kGroupSizes);
  declare.between(op.rounding, int64_t(Rounding::even), int64_t(Rounding::outward));
  declare.require(op.weight, !nibbles || K % 2 == 0, "must have an even K for 4 bits, got {}", {K});
  declare.require(op.group_size, !grouped || field(op.lenient) || K % group == 0,
                  "must divide K = {}, got {}", {K, group});
  declare
      .tensor(op.qweight, either(nibbles, DType::uint8, DType::int8),
              {N, either(nibbles, K / 2, K)})
      .contiguous();
  declare.tensor(op.scale, kFloat, {N, when(grouped, Size("groups", (K + group - 1) / group))})
      .contiguous();
}

POLYKERN_DECLARE(DequantizeWeight) {
  const auto [N, K] = quantize::declare_weight(op, declare);
  declare.tensor(op.weight, kFloat, {N, K}).contiguous();
}

POLYKERN_DECLARE(RepackWeight) {
  const Size rows("N"), columns("K");
  const Expression interleave = field(op.interleave), per_byte = 8 / field(op.bits);
  const Expression plain = either(field(op.bits) == 4, DType::uint8, DType::int8);
  declare.one_of(op.bits, {4, 8});
  declare.tensor(op.weight, either(interleave, plain, DType::int8), {rows, columns}).contiguous();
  const Size N("N", either(interleave, rows, rows * per_byte));
  const Size K("K", either(interleave, columns * per_byte, columns));
  const Expression step = either(field(op.sm_70), 2, 64);
  declare.require(op.weight, N % 16 == 0 && K % step == 0,
                  "must have an N that 16 divides and a K that {} divides, got N = {} and K = {}",
                  {step, N, K});
  const Size packed_N("N*bits/8", N / per_byte), packed_K("K*bits/8", K / per_byte);
  declare
      .tensor(op.repacked, either(interleave, DType::int8, plain),
              {either(interleave, packed_N, N), either(interleave, K, packed_K)})
      .contiguous();
}

}  // namespace polykern
