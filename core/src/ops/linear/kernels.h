// The linears' kernels. Each finds out[m,n], the sum over k of left[m,k] right[n,k].
#pragma once

#include "ops/quantize/kernels.h"
#include "polykern/ops/linear.h"

namespace polykern::linear {

/// out = activation(sum * row_scale * column_scale + bias), with whichever of them are there.
struct Epilogue {
  RowsView out;  ///< Contiguous. If it is int32, it takes the sums as they are.
  Strided<1> row_scale = {}, column_scale = {}, bias = {};
  Activation activation = Activation::none;
};

/// One side of a product. Its terms lie along its rows, or else down its columns.
struct Side {
  RowsView rows;
  bool terms_down = false;

  int64_t lines() const { return terms_down ? rows.size : rows.count; }
  int64_t terms() const { return terms_down ? rows.count : rows.size; }

  /// The same numbers, seen along the axis that is contiguous if there is one.
  Side natural() const {
    const bool flips = rows.even() && rows.stride() != 1 && (rows.pitch() == 1 || rows.count == 1);
    if (!flips) return *this;
    RowsView flipped = rows.transposed();
    flipped.elements.strides[0] = 1;
    return {flipped, !terms_down};
  }
};

/// Both sides are int8, or both have one floating dtype.
struct Product {
  Side left, right;
  Epilogue epilogue;
  bool float16_sums = false;
};

struct WeightOnly {
  RowsView x;
  quantize::Codes weight;
  Epilogue epilogue;
};

/// Sums the columns of `rows`.
struct ColumnSums {
  RowsView rows;
  Strided<1> sums;
};

/// What a device does for the operators. Each step is called twice, as kernels are.
struct Steps {
  void (*quantize)(const quantize::Quantizing&, const Context&);
  void (*multiply_int8)(const Product&, const Context&, Workspace&);
  void (*multiply_floats)(const Product&, const Context&, Workspace&);
  void (*multiply_weight)(const WeightOnly&, const Context&, Workspace&);
  /// out[m,k] is the sum over n of x[m,n] weight[n,k].
  void (*multiply_weight_back)(const WeightOnly&, const Context&, Workspace&);
  void (*sum_columns)(const ColumnSums&, const Context&);
};

template <Isa>
void multiply_int8_cpu(const Product& pass, const Context& context, Workspace& workspace);
/// For AVX-512 alone.
template <Isa>
void multiply_int8_vnni(const Product& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_floats_cpu(const Product& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_weight_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_weight_back_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace);
template <Isa>
void sum_columns_cpu(const ColumnSums& pass, const Context& context);

void multiply_int8_hopper(const Product& pass, const Context& context, Workspace& workspace);
void multiply_int8_ampere(const Product& pass, const Context& context, Workspace& workspace);
void multiply_int8_portable(const Product& pass, const Context& context, Workspace& workspace);
void multiply_floats_hopper(const Product& pass, const Context& context, Workspace& workspace);
void multiply_floats_portable(const Product& pass, const Context& context, Workspace& workspace);
void multiply_weight_hopper(const WeightOnly& pass, const Context& context, Workspace& workspace);
void multiply_weight_portable(const WeightOnly& pass, const Context& context, Workspace& workspace);
void sum_columns_gpu(const ColumnSums& pass, const Context& context);

}  // namespace polykern::linear
