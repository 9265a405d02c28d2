// Elementary functions of whole vectors.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

/// Taylor's terms x^0/First! + x^1/(First+Step)! + ..., up to the factorial of Last.
template <int First, int Last, int Step, class V>
POLYKERN_INLINE V factorial_series(V x) {
  constexpr auto coefficient = [] {
    double value = 1;
    for (int factor = 2; factor <= First; ++factor) value /= factor;
    return LaneOf<V>(value);
  }();
  if constexpr (First >= Last) {
    return splat<V>(coefficient);
  } else {
    return factorial_series<First + Step, Last, Step>(x) * x + coefficient;
  }
}

/// Adding this to a number leaves the nearest integer in the low bits of the sum.
template <class R>
constexpr R kRounder = R(3) * (int64_t{1} << (std::numeric_limits<R>::digits - 2));

/// For x up to 88 (709 in double). Results too small to be normal are 0.
template <class V>
POLYKERN_INLINE V exp(V x) {
  using R = LaneOf<V>;
  constexpr bool single = sizeof(R) == 4;
  constexpr R least = single ? -87 : -708;
  // The first part of ln 2 is short, so that its product with a whole number is exact.
  constexpr R ln2_high = 0x1.62e4p-1, ln2_low = 0x1.7f7d1cf79abcap-20;

  const V rounded = x * std::numbers::log2e_v<R> + kRounder<R>;
  const V octaves = rounded - kRounder<R>;
  const V rest = (x - octaves * ln2_high) - octaves * ln2_low;
  const V power = V((BitsOf<V>(rounded) + (std::numeric_limits<R>::max_exponent - 1))
                    << (std::numeric_limits<R>::digits - 1));
  return x < least ? V{} : factorial_series<0, single ? 7 : 13, 1>(rest) * power;
}

template <class V>
POLYKERN_INLINE V tanh(V x) {
  using R = LaneOf<V>;
  const V doubled = x < 0 ? x + x : -(x + x);
  // exp(y) - 1, by its series where the subtraction would cancel.
  const V less_one = doubled > R(-0.5)
                         ? factorial_series<1, sizeof(R) == 4 ? 8 : 15, 1>(doubled) * doubled
                         : exp(doubled) - R(1);
  const V negative = less_one / (less_one + R(2));
  return x < 0 ? negative : -negative;
}

/// For x of at least 0. In float it is within 2e-7, by Abramowitz and Stegun's formula 7.1.26.
template <class V>
POLYKERN_INLINE V erfc(V x) {
  if constexpr (sizeof(LaneOf<V>) == 4) {
    const V t = 1 / (1 + 0.3275911f * x);
    return t *
           (0.254829592f +
            t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)))) *
           exp(-x * x);
  } else {
    for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = __builtin_erfc(x[lane]);
    return x;
  }
}

/// The cosine and sine of an angle given in whole revolutions.
POLYKERN_INLINE void cos_sin_of_revolutions(Vec<double> revolutions, Vec<double>& cos,
                                            Vec<double>& sin) {
  const Vec<double> whole = (revolutions + kRounder<double>)-kRounder<double>;
  const Vec<double> half_angle = (revolutions - whole) * std::numbers::pi;
  const Vec<double> negative_square = -half_angle * half_angle;
  const Vec<double> half_cos = factorial_series<0, 20, 2>(negative_square);
  const Vec<double> half_sin = factorial_series<1, 21, 2>(negative_square) * half_angle;
  cos = 1.0 - 2.0 * half_sin * half_sin;
  sin = 2.0 * half_sin * half_cos;
}

}  // namespace
}  // namespace polykern::cpu
