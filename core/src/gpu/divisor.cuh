#pragma once

#include "gpu/vendor.cuh"

namespace polykern::gpu {

/// Divides numbers below 2^31 by a multiplication and a shift that the host works out.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor > 1 ? divisor : 1), shift(0) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  __device__ __forceinline__ uint32_t quotient(uint32_t number) const {
    return (__umulhi(number, multiplier) + number) >> shift;
  }

  /// Returns the remainder and leaves the quotient in `number`.
  __device__ __forceinline__ uint32_t split_off(uint32_t& number) const {
    const uint32_t whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

}  // namespace polykern::gpu
