#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// What becomes of ties. `outward` moves every fraction away from zero.
enum class Rounding : int64_t { even, away, outward };

/// q = round(x / scale), by default with each row's largest size / 127 as its scale.
struct Quantize {
  Input x;                            ///< [...,K].
  OptionalInput scale;                ///< One number, or one for each row.
  std::optional<double> fixed_scale;  ///< In place of `scale`.
  int64_t rounding = 0;               ///< A `Rounding`.
  OptionalInput shift, smooth;        ///< [K]. x first becomes (x + shift) smooth, in its dtype.
  bool multiply = false;              ///< By the scale, rather than divide.
  int64_t least = -127, most = 127;
  Output q;           ///< Like x, in int8.
  Output used_scale;  ///< [...,1], in float32.

  POLYKERN_OPERATOR("quantize", x, scale, fixed_scale, rounding, shift, smooth, multiply, least,
                    most, q, used_scale)
};

struct Dequantize {
  Input q;      ///< [...,K], in int8 or int32.
  Input scale;  ///< One number, one for each row, or [K] if `by_column`.
  bool by_column = false;
  Output out;

  POLYKERN_OPERATOR("dequantize", q, scale, by_column, out)
};

struct QuantizedWeight {
  Input qweight;  ///< int8 [N,K], or uint8 [N,K/2] that holds q + 8 with even k in the low bits.
  Input scale;    ///< [N], or [N,groups], in float32.

  /// K.
  int64_t terms() const { return qweight.size(-1) * (qweight.dtype == DType::uint8 ? 2 : 1); }
};

struct QuantizeWeight {
  Input weight;  ///< [N,K].
  int64_t bits = 8;
  std::optional<int64_t> group_size;
  int64_t rounding = 0;
  /// Lets the last group be short, and lets a scale of 0 saturate q instead of zeroing it.
  bool lenient = false;
  Output qweight;
  Output scale;  ///< Of any floating dtype, to which it is rounded before it divides.

  POLYKERN_OPERATOR("quantize_weight", weight, bits, group_size, rounding, lenient, qweight, scale)
};

struct DequantizeWeight : QuantizedWeight {
  Output weight;

  POLYKERN_OPERATOR("dequantize_weight", qweight, scale, weight)
};

/// Moves weights between `QuantizedWeight`'s layout and the int8 [N bits / 8, K] tensors of
/// FasterTransformer's kernels, whose layout for sm_70 differs from the later one.
struct RepackWeight {
  Input weight;
  int64_t bits = 8;
  bool sm_70 = false, interleave = false;
  Output repacked;

  POLYKERN_OPERATOR("repack_weight", weight, bits, sm_70, interleave, repacked)
};

}  // namespace POLYKERN_PUBLIC polykern
