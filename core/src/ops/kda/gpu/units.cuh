// float16 has 8 times the precision of bfloat16 but little range, so the tensor cores work in units
// that are chosen for each head of each sequence, from the largest values that a survey found.
#pragma once

#include "gpu/arch/vendor.cuh"
#include "ops/kda/kernels.h"

namespace polykern::kda {

/// As an integer that sorts as the magnitude does, with NaN above infinity.
__device__ __forceinline__ uint32_t magnitude_bits(float value) {
  return __float_as_uint(value) & 0x7fffffffu;
}

constexpr uint32_t kInfinityBits = 0x7f800000u;

/// What is known of one head of one sequence. It starts as zeros, and grows by integer atomics,
/// whose order does not matter.
struct Survey {
  /// The unit of the two sums.
  static constexpr float kOne = 1 << 16;

  // The largest magnitudes. Those of q and k are not taken if they are normalised.
  uint32_t query, key, beta, value, state, grad_out, grad_state;
  /// The complement of the least among the chunks' largest values, zeros apart.
  uint32_t faintest_value;
  /// Something overflowed, or fell too far below its unit.
  uint32_t out_of_range;
  /// Over tokens: how alike the key is to a later one, and how much of q the token's own write
  /// cancels. Both are between 0 and 1.
  unsigned long long key_likeness, query_cancelled;
};

/// What an operand of 1 stands for. k is multiplied by `write`, so that L has no unit.
struct Units {
  float query = 1, write = 1, value = 1, grad_out = 1;

  Units() = default;
  __device__ __forceinline__ Units(const Inputs& in, const Survey& survey) {
    query = octave(fabsf(in.scale) * (in.l2norm ? 1 : __uint_as_float(survey.query)));
    write = octave(__uint_as_float(survey.beta) * (in.l2norm ? 1 : __uint_as_float(survey.key)));
    // These leave room for a state some hundred times the largest value.
    value =
        octave(__uint_as_float(survey.value), __uint_as_float(survey.state) * inverse(write)) / 32;
    grad_out = octave(__uint_as_float(survey.grad_out),
                      __uint_as_float(survey.grad_state) * inverse(query)) /
               16;
  }

  __device__ __forceinline__ float state() const { return value * write; }
  __device__ __forceinline__ float out() const { return state() * query; }
  __device__ __forceinline__ float grad_state() const { return grad_out * query; }
  __device__ __forceinline__ float grad_value() const { return grad_state() * write; }

  /// Exact, since units are powers of two.
  __device__ __forceinline__ static float inverse(float unit) { return gpu::fast_reciprocal(unit); }

 private:
  /// The larger one's power of two, so that a change of unit rounds nothing.
  __device__ __forceinline__ static float octave(float peak, float other = 0) {
    const uint32_t larger = greater(magnitude_bits(peak), magnitude_bits(other));
    return larger ? __uint_as_float(larger & kInfinityBits) : 1;
  }
};

}  // namespace polykern::kda
