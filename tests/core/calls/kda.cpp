#include "calls.h"

static const Calls calls([] {
  const TensorView q = zeros({9, 2, 8}), v = zeros({9, 4, 6});
  const auto kda = result_of(Kda{{.q = q,
                                  .k = q,
                                  .v = v,
                                  .g = zeros({9, 4, 8}),
                                  .beta = zeros({9, 4}),
                                  .cu_seqlens = zeros({4}, DType::int32)}});
  EXPECT(has_shape(kda.final_state, {3, 4, 8, 6}));
  EXPECT(!result_of(KdaBackward{kda, {}, {}, v}).grad_A_log);
  EXPECT(result_of(KdaDecode{kda, kda.final_state}).state.data == kda.final_state.data);
});
