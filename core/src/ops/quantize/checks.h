// What the quantisers and the linears both ask of weights and scales.
#pragma once

#include "declaration/declaration.h"
#include "polykern/ops/quantize.h"
#include "runtime/checks.h"

namespace polykern::quantize {

struct WeightSizes {
  Size N, K;
};

WeightSizes declare_weight(const QuantizedWeight& weight, Declaration& declare);
/// Whether a row of `size` numbers may have so many scales.
bool takes_groups(int64_t size, int64_t groups);
/// Checks that the weight has a scale for each channel, or for each group of a size that we take.
void check_groups(const QuantizedWeight& weight, const Checks& checks);
/// Checks that at most one is given, and that it suits the rows of x.
void check_row_scale(const TensorView& scale, const std::optional<double>& fixed,
                     const TensorView& x, const Checks& checks);

inline constexpr std::initializer_list<int64_t> kGroupSizes = {32, 64, 128};

}  // namespace polykern::quantize
