// For each family's outputs.cpp. Wrong inputs give some shape, and `Plan` then names the fault.
#pragma once

#include <span>

#include "polykern/run.h"
#include "runtime/checks.h"

namespace polykern {

/// Describes outputs on the device of `lead`. Those that are there already stay as they are.
class Outputs {
 public:
  /// The rank of an output that is left out, but that a C caller has asked to have described.
  static constexpr int kWanted = -2;

  explicit Outputs(const TensorView& lead) : device_(lead.device) {}

  void dense(TensorView& output, DType dtype, std::initializer_list<int64_t> shape) const {
    describe(output, dtype, shape);
  }

  /// For an output that few callers need.
  void if_wanted(TensorView& output, DType dtype, std::initializer_list<int64_t> shape) const {
    if (output.rank == kWanted) describe(output, dtype, shape);
  }

  // These leave the output out if the model is.

  void like(TensorView& output, const TensorView& model) const {
    rows_like(output, model.dtype, model, model.size(-1));
  }
  /// The model's shape, but for its last axis.
  void rows_like(TensorView& output, DType dtype, const TensorView& model, int64_t size) const;
  /// With its axes in the model's order in memory.
  void laid_out_like(TensorView& output, const TensorView& model) const;

 private:
  void describe(TensorView& output, DType dtype, std::span<const int64_t> shape) const;

  DLDevice device_;
};

inline int64_t count_sequences(int64_t rows, const TensorView& cu_seqlens) {
  return cu_seqlens ? cu_seqlens.size(-1) - 1 : rows;
}

}  // namespace polykern
