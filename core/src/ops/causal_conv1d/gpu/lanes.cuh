#pragma once

#include "gpu/elements.cuh"
#include "math/scalar_math.cuh"
#include "ops/causal_conv1d/states.h"

namespace polykern::causal_conv1d {

/// The `Lanes` of states.h, for one channel of any dtype and layout.
struct OneLane {
  using Math = math::ScalarMath;
  int64_t channel;

  __device__ float read(const Strided<3>& from, int64_t row, int64_t step) const {
    return gpu::load_any(from, from.offset(row, step, channel));
  }
  __device__ void write(const Strided<3>& to, int64_t row, int64_t step, float value) const {
    gpu::store_any(to, to.offset(row, step, channel), value);
  }
  __device__ float bias(const Inputs& in) const {
    return in.bias ? gpu::load_any(in.bias, in.bias.offset(channel)) : 0;
  }
  __device__ float weight(const Inputs& in, int tap) const {
    return gpu::load_any(in.weight, in.weight.offset(channel, tap));
  }
};

}  // namespace polykern::causal_conv1d
