#include "calls.h"

static const Calls calls([] {
  const TensorView x = zeros({2, 3, 64}, DType::float16), weight = zeros({16, 64});
  const auto tokens = result_of(Quantize{x});
  result_of(Dequantize{tokens.q, tokens.used_scale});
  result_of(Int8Matmul{tokens.q, zeros({64, 5}, DType::int8)});
  const auto bytes = result_of(QuantizeWeight{weight});
  EXPECT(result_of(A8w8Linear{x, bytes.qweight, bytes.scale}).out.dtype == DType::float16);

  const auto nibbles = result_of(QuantizeWeight{weight, 4, 32});
  const QuantizedWeight stored{nibbles.qweight, nibbles.scale};
  EXPECT(has_shape(result_of(DequantizeWeight{stored}).weight, {16, 64}));
  result_of(RepackWeight{.weight = nibbles.qweight, .bits = 4, .interleave = true});
  result_of(WeightOnlyLinearBackward{stored, result_of(WeightOnlyLinear{stored, x}).out});
  const auto product = result_of(Matmul{x, zeros({64, 5}, DType::float16)});
  result_of(MatmulBackward{x, product.b, product.out});
});
