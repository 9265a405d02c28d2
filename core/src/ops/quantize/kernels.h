// The quantisers' kernels, and the arguments in the form that they read. The linears use them too.
#pragma once

#include "polykern/ops/quantize.h"
#include "runtime/isa.h"
#include "runtime/rows_view.h"
#include "runtime/workspace.h"

namespace polykern::quantize {

/// GPU threads take so many neighbours at a time.
constexpr int kRun = 8;

/// Integers with a scale for each group of a row. uint8 holds two of them.
struct Quantized {
  RowsView q, scale;
  int64_t size = 0, group = 1;

  Quantized() = default;
  /// `group` is 0 for whole rows.
  Quantized(const RowsView& q, const RowsView& scale, int64_t group);
  explicit Quantized(const Dequantize& op);
  explicit Quantized(const QuantizedWeight& weight);

  POLYKERN_INLINE bool nibbles() const { return q.dtype() == DType::uint8; }
  bool has_whole_runs() const { return q.aligned(nibbles() ? kRun / 2 : kRun); }
};

struct Quantizing {
  RowsView x;
  Quantized to;  ///< Contiguous, apart from its pitch.
  RowsView given_scale;
  bool has_fixed_scale = false;
  float fixed_scale = 0;
  Rounding rounding = Rounding::even;
  Strided<1> shift = {}, smooth = {};
  bool multiply = false, saturate = false;
  float least = -127, most = 127;

  Quantizing(const TensorView& x, const Quantized& to, const TensorView& scale,
             std::optional<double> fixed_scale);
  explicit Quantizing(const Quantize& op);
  explicit Quantizing(const QuantizeWeight& op);

  POLYKERN_INLINE bool finds_scale() const { return !given_scale && !has_fixed_scale; }

  /// The whole number for x, in x's type, which may be a vector of R.
  template <class V, class R>
  POLYKERN_INLINE V quantized_value(V x, R scale) const {
    const V zero{}, low = zero + R(least), high = zero + R(most);
    if (scale == 0 && !multiply && !saturate) return zero;
    if (scale == 0 && to.nibbles()) return low;
    V ratio = multiply ? x * scale : x / scale;
    ratio = ratio == ratio ? ratio : saturate ? high : zero;
    ratio = ratio < low ? low : ratio > high ? high : ratio;
    constexpr R kRounder = sizeof(R) == 4 ? 0x1.8p23 : 0x1.8p52;
    const V nearest = (ratio + kRounder) - kRounder;
    if (rounding == Rounding::even) return nearest;
    const V sign = ratio < 0 ? zero - 1 : zero + 1, lost = (ratio - nearest) * sign;
    return (rounding == Rounding::away ? lost == R(0.5) : lost > 0) ? nearest + sign : nearest;
  }
};

struct Dequantizing {
  Quantized from;
  RowsView out;  ///< Contiguous, apart from its pitch.

  Dequantizing(const Quantized& from, const RowsView& out) : from(from), out(out) {}
  explicit Dequantizing(const Dequantize& op) : from(op), out(op.out) {}
  explicit Dequantizing(const DequantizeWeight& op) : from(op), out(op.weight) {}
};

template <Isa>
void run_cpu(const Quantizing& pass, const Context& context);
template <Isa>
void run_cpu(const Dequantizing& pass, const Context& context);
void run_gpu(const Quantizing& pass, const Context& context);
void run_gpu(const Dequantizing& pass, const Context& context);

struct Repacking;
template <Isa>
void run_cpu(const Repacking& pass, const Context& context);
void run_gpu(const Repacking& pass, const Context& context);

}  // namespace polykern::quantize
