// A head's one gate and its beta, for kernels with a lane for each token.
#pragma once

#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

/// The loads start together, and the first use waits.
class HeadGate {
 public:
  __device__ __forceinline__ HeadGate(const Inputs& in, int64_t row, int64_t step, int head)
      : g_(in.g, in.g.offset(row, step, head, 0)),
        beta_(in.beta, in.beta.offset(row, step, head)),
        parameters_(in, head, 0) {}

  __device__ __forceinline__ float raw_beta(const Inputs& in) const {
    return beta_.value(in.beta.dtype);
  }

  __device__ __forceinline__ Math::Gated with_slopes(const Inputs& in) const {
    const float z = g_.value(in.g.dtype) + parameters_.bias(in);
    Math::Gated gated;
    with_gate(in.gate, [&](auto gate) {
      gated = Math::gate<gate()>(z, parameters_.rate(in), in.lower_bound);
    });
    return gated;
  }

 private:
  AnyFloat g_, beta_;
  GateParameters<1> parameters_;
};

}  // namespace polykern::kda::tensor_cores
