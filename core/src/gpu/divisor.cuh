#pragma once

#include "gpu/arch/vendor.cuh"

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

/// For numbers that are usually, but not always, below 2^31.
struct WideDivisor {
  int64_t value;
  Divisor narrow;

  WideDivisor() = default;
  explicit WideDivisor(int64_t divisor)
      : value(divisor > 1 ? divisor : 1), narrow(divisor > INT32_MAX ? 1 : divisor) {}

  __device__ __forceinline__ int64_t split_off(int64_t& number) const {
    if ((number | value) <= INT32_MAX) {
      uint32_t low = number;
      const uint32_t remainder = narrow.split_off(low);
      number = low;
      return remainder;
    }
    const int64_t whole = number;
    number = wide_quotient(whole, value);
    return whole - number * value;
  }

 private:
  __device__ POLYKERN_NOINLINE static int64_t wide_quotient(uint64_t a, uint64_t b) {
    return a / b;
  }
};

}  // namespace polykern::gpu
