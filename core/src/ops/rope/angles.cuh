#pragma once

#include <cmath>

#include "gpu/arch/vendor.cuh"
#include "ops/rope/kernels.h"

namespace polykern::rope {

/// Pair i turns by 2^(i * this) radians a step.
inline double log2_rate_of(const Call& call) {
  return -std::log2(call.base) / greater<int64_t>(call.pairs, 1);
}

__device__ __forceinline__ Rotation<float> generated_rotation(int64_t position, int64_t pair,
                                                              double log2_rate, bool transposed) {
  // In double, because float32 would keep only 3 bits of the angle at position 2^20.
  const double revolutions = position * (exp2(pair * log2_rate) * 0.15915494309189535);
  float sine, cosine;
  sincospif(float(2 * (revolutions - rint(revolutions))), &sine, &cosine);
  return Rotation<float>::of(cosine, sine, cosine, sine, transposed);
}

}  // namespace polykern::rope
