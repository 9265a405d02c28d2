// The elementary functions of a vector on the CPU.
#pragma once

#include "cpu/math.h"
#include "math/activations.h"

namespace polykern::math {
namespace {

template <class Real>
struct VectorMath {
  using R = Real;
  using V = cpu::Vec<R>;
  POLYKERN_INLINE static V exp(V x) { return cpu::exp(x); }
  POLYKERN_INLINE static V abs(V x) { return x < 0 ? -x : x; }
  POLYKERN_INLINE static V reciprocal(V x) { return R(1) / x; }
  POLYKERN_INLINE static V normal_cdf(V x) {
    const V tail = cpu::erfc(abs(x) * R(std::numbers::sqrt2 / 2)) * R(0.5);
    return x < 0 ? tail : 1 - tail;
  }
};

template <class R>
using VectorActivations = Activations<VectorMath<R>>;

}  // namespace
}  // namespace polykern::math
