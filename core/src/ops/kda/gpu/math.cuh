// formulas.h for one float on the GPU.
#pragma once

#include "gpu/elements.cuh"
#include "math/scalar_math.cuh"
#include "ops/kda/formulas.h"
#include "ops/kda/kernels.h"

namespace polykern::kda {

using math::ScalarMath;
using Math = Formulas<ScalarMath>;

__device__ __forceinline__ float norm_factor(const Inputs& in, float sum_of_squares) {
  return in.l2norm ? rsqrtf(sum_of_squares + float(kNormEpsilon)) : 1;
}

/// Only a gate that is given as a log decay can be positive.
__device__ __forceinline__ void check_log_decay(const Inputs& in, float log_decay) {
  if (log_decay > 0) in.faults.report(Fault::log_gate, __float_as_int(log_decay));
}

/// Beta, and its derivative by the raw input.
__device__ __forceinline__ Math::Sigmoid activate_beta(const Inputs& in, float raw) {
  const Math::Sigmoid beta = in.beta_sigmoid ? Math::sigmoid(raw) : Math::Sigmoid{raw, 1};
  return {beta.value * float(in.beta_scale), beta.slope * float(in.beta_scale)};
}

/// A_log, and dt_bias in a few channels. The loads start together, and the first use waits.
template <int Channels>
class GateParameters {
 public:
  /// The channels are `pitch` apart.
  __device__ __forceinline__ GateParameters(const Inputs& in, int head, int first, int pitch = 1) {
    if (in.log_rate) log_rate_ = gpu::AnyFloat(in.log_rate, in.log_rate.offset(head));
    if (!in.gate_bias || in.key_size == 0) return;
#pragma unroll
    for (int i = 0; i < Channels; ++i) {
      const int channel = lesser(first + i * pitch, in.key_size - 1);
      bias_[i] = gpu::AnyFloat(in.gate_bias, in.gate_bias.offset(head, channel));
    }
  }

  __device__ __forceinline__ float rate(const Inputs& in) const {
    return expf(log_rate_.value(in.log_rate.dtype));
  }
  __device__ __forceinline__ float bias(const Inputs& in, int i = 0) const {
    return bias_[i].value(in.gate_bias.dtype);
  }

 private:
  gpu::AnyFloat log_rate_, bias_[Channels];
};

}  // namespace polykern::kda
