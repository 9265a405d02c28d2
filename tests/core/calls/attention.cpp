#include "calls.h"

static const Calls calls([] {
  const TensorView q = zeros({2, 3, 4, 8}), k = zeros({2, 7, 2, 8}), v = zeros({2, 7, 2, 6});
  const auto full = result_of(Attention{{{q}, k, v}});
  EXPECT(has_shape(full.out, {2, 3, 4, 6}) && has_shape(full.lse, {2, 4, 3}));
  result_of(AttentionBackward{full, full.out, full.lse, full.lse_rest, full.out});
  result_of(AttentionDecode{{q}, k, v, zeros({2}, DType::int32)});
});
