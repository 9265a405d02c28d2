// formulas.h for one float on the GPU.
#pragma once

#include <numbers>

#include "gpu/elements.cuh"
#include "ops/kda/formulas.h"
#include "ops/kda/kernels.h"

namespace polykern::kda {

struct ScalarMath {
  using R = float;
  using V = float;
  __device__ __forceinline__ static float exp(float x) {
    return gpu::fast_exp2(x * std::numbers::log2e_v<float>);
  }
  __device__ __forceinline__ static float abs(float x) { return fabsf(x); }
  __device__ __forceinline__ static float reciprocal(float x) { return gpu::fast_reciprocal(x); }
};

using Math = Formulas<ScalarMath>;

__device__ __forceinline__ float norm_factor(const Inputs& in, float sum_of_squares) {
  return in.l2norm ? rsqrtf(sum_of_squares + float(kNormEpsilon)) : 1;
}

/// Beta, and its derivative by the raw input.
__device__ __forceinline__ Math::Sigmoid activate_beta(const Inputs& in, float raw) {
  const Math::Sigmoid beta = in.beta_sigmoid ? Math::sigmoid(raw) : Math::Sigmoid{raw, 1};
  return {beta.value * float(in.beta_scale), beta.slope * float(in.beta_scale)};
}

__device__ __forceinline__ float read_beta(const Inputs& in, int64_t row, int64_t step, int head) {
  return gpu::load_any(in.beta, in.beta.offset(row, step, head));
}

__device__ __forceinline__ float read_rate(const Inputs& in, int head) {
  return in.log_rate ? expf(gpu::load_any(in.log_rate, in.log_rate.offset(head))) : 1;
}

__device__ __forceinline__ float read_gate_bias(const Inputs& in, int head, int channel) {
  if (!in.gate_bias || channel >= in.key_size) return 0;
  return gpu::load_any(in.gate_bias, in.gate_bias.offset(head, channel));
}

/// Calls `body` with a value of the type that stores the floating `dtype`.
template <class Body>
__device__ __forceinline__ void with_stored_type(DType dtype, const Body& body) {
  if (dtype == DType::bfloat16) return body(gpu::BFloat16{});
  if (dtype == DType::float16) return body(gpu::Float16{});
  body(float{});
}

}  // namespace polykern::kda
