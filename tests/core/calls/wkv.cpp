#include "calls.h"

static const Calls calls([] {
  const TensorView keys = zeros({2, 70, 5}, DType::bfloat16), decay = zeros({5});
  const auto wkv = result_of(Wkv{{decay, decay, keys, keys, zeros({2, 3, 5})}});
  EXPECT(has_shape(wkv.final_state, {2, 3, 5}) && wkv.final_state.dtype == DType::float32);
  EXPECT(result_of(WkvBackward{wkv, wkv.checkpoints, keys}).grad_state);
});
