// The GEMMs that operators share. Each finds out[m,n], the sum over k of left[m,k] right[n,k], and
// is called twice, as kernels are.
#pragma once

#include "polykern/activation.h"
#include "polykern/context.h"
#include "runtime/isa.h"
#include "runtime/rows_view.h"
#include "runtime/workspace.h"

namespace polykern::gemm {

/// One element of a row of the result, which is known beforehand.
struct alignas(8) Pivot {
  float value;
  int column;
};

/// Turns each result into exp(scale * (result - its row's pivot)). The pivot's own becomes 0, and
/// so do those past the first `columns`.
struct Exponentials {
  const Pivot* pivots = nullptr;
  float scale = 1;
  int columns = 0;
  bool stored = true;  ///< Otherwise only their sums are wanted.
};

/// out = activation(accumulator * row_scale * column_scale + bias), with whichever are there.
struct Epilogue {
  RowsView out;  ///< Contiguous. If it is int32, it takes the accumulators as they are.
  Strided<1> row_scale = {}, column_scale = {}, bias = {};
  Activation activation = Activation::none;

  // These are for floating GEMMs, whose `out` may also be float32 beside 16-bit operands.

  bool add = false;  ///< To what a float32 `out` holds.
  /// For a 16-bit `out` on a GPU, whose rows must then be padded to whole spans. Each span is
  /// stored less its largest value, which goes here, so that the values near that keep their
  /// precision.
  float* centers = nullptr;
  Exponentials exponentials = {};  ///< With pivots, `centers` gets the sum of each span instead.
  Condition needed = {};           ///< On a GPU, nothing is done unless it holds.
};

/// The columns that share a center.
constexpr int kCenterSpan = 64;

/// K runs along its rows, or down its columns if it is MN-major.
struct Operand {
  RowsView rows;
  bool mn_major = false;

  int64_t size_mn() const { return mn_major ? rows.size : rows.count; }
  int64_t size_k() const { return mn_major ? rows.count : rows.size; }

  /// The same numbers, seen along the axis that is contiguous if there is one.
  Operand natural() const {
    const bool flips = rows.even() && rows.stride() != 1 && (rows.pitch() == 1 || rows.count == 1);
    if (!flips) return *this;
    RowsView flipped = rows.transposed();
    flipped.elements.strides[0] = 1;
    return {flipped, !mn_major};
  }
};

/// Both operands are int8, or both have one floating dtype.
struct Gemm {
  Operand left, right;
  Epilogue epilogue;
  bool float16_accumulators = false;
};

template <Isa>
void multiply_int8_cpu(const Gemm& pass, const Context& context, Workspace& workspace);
/// These two are for AVX-512 alone.
template <Isa>
void multiply_int8_vnni(const Gemm& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_int8_amx(const Gemm& pass, const Context& context, Workspace& workspace);
template <Isa>
void multiply_floats_cpu(const Gemm& pass, const Context& context, Workspace& workspace);

void multiply_int8_hopper(const Gemm& pass, const Context& context, Workspace& workspace);
void multiply_int8_ampere(const Gemm& pass, const Context& context, Workspace& workspace);
void multiply_floats_hopper(const Gemm& pass, const Context& context, Workspace& workspace);
void multiply_floats_portable(const Gemm& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::gemm
