// The linears' own kernels, which multiply by quantised weights. Their other GEMMs are gemm/'s.
#pragma once

#include "gemm/gemm.h"
#include "math/column_sums.h"
#include "ops/quantize/kernels.h"
#include "polykern/ops/linear.h"

namespace polykern::linear {

using namespace gemm;

struct WeightOnly {
  RowsView x;
  quantize::Quantized weight;
  Epilogue epilogue;
};

/// What a device does for the operators. Each step is called twice, as kernels are.
struct Steps {
  void (*quantize)(const quantize::Quantizing&, const Context&);
  void (*multiply_int8)(const Gemm&, const Context&, Workspace&);
  void (*multiply_floats)(const Gemm&, const Context&, Workspace&);
  void (*multiply_weight)(const WeightOnly&, const Context&, Workspace&);
  /// out[m,k] is the sum over n of x[m,n] weight[n,k].
  void (*multiply_weight_back)(const WeightOnly&, const Context&, Workspace&);
  void (*sum_columns)(const math::ColumnSums&, const Context&);
};

template <Isa>
void multiply_weight_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_weight_back_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace);

/// It shares the kernels for quantised weights.
void multiply_int8_portable(const Gemm& pass, const Context& context, Workspace& workspace);
void multiply_weight_hopper(const WeightOnly& pass, const Context& context, Workspace& workspace);
void multiply_weight_portable(const WeightOnly& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::linear
