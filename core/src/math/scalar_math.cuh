// The elementary functions of one float on a GPU.
#pragma once

#include <numbers>

#include "gpu/arch/vendor.cuh"
#include "math/activations.h"

namespace polykern::math {

struct ScalarMath {
  using R = float;
  using V = float;
  __device__ __forceinline__ static float exp(float x) {
    return gpu::fast_exp2(x * std::numbers::log2e_v<float>);
  }
  __device__ __forceinline__ static float abs(float x) { return fabsf(x); }
  __device__ __forceinline__ static float reciprocal(float x) { return gpu::fast_reciprocal(x); }
  __device__ __forceinline__ static float normal_cdf(float x) {
    return 0.5f * (1 + erff(x * float(std::numbers::sqrt2 / 2)));
  }
};

using ScalarActivations = Activations<ScalarMath>;

}  // namespace polykern::math
