// The steps of the losses, which op.cpp puts together. Each device has its own.
#pragma once

#include "gemm/gemm.h"
#include "math/column_sums.h"
#include "polykern/ops/cross_entropy.h"
#include "runtime/faults.h"

namespace polykern::cross_entropy {

/// What the device finds out about the tokens, for the later steps to read.
struct Survey {
  int64_t count;        ///< Of those that are not ignored.
  double largest_grad;  ///< Among their losses' gradients, if each has its own, and otherwise 1.
};

struct Tokens {
  RowsView labels, grad_loss;  ///< Columns. grad_loss has a single row if the loss is reduced.
  int64_t ignore_index;
  Reduction reduction;
  double smoothing, softcap, logit_scale, z_loss;
  Survey* survey = nullptr;
  /// If they are not null, the survey lists the tokens that count, and gives each token's place in
  /// that list or -1.
  int64_t *listed = nullptr, *places = nullptr;
  Faults faults = {};

  POLYKERN_INLINE int64_t label(int64_t token) const {
    return labels.dtype() == DType::int32 ? *labels.at<int32_t>(token) : *labels.at<int64_t>(token);
  }
  POLYKERN_INLINE bool has_own_grads() const { return grad_loss && reduction == Reduction::none; }

  /// A gradient of logits is the product of `weight_of` its token and `common_factor`. The first is
  /// at most 1, so that 16-bit floats can hold it whatever the loss is multiplied by.
  template <class Access>
  POLYKERN_KERNEL_INLINE double weight_of(int64_t token) const {
    return has_own_grads()
               ? Access::read(grad_loss.elements, grad_loss.offset(token)) / survey->largest_grad
               : 1;
  }
  template <class Access>
  POLYKERN_KERNEL_INLINE double common_factor() const {
    if (survey->count == 0) return 0;
    const double grad =
        reduction == Reduction::none ? survey->largest_grad : Access::read(grad_loss.elements, 0);
    return grad * logit_scale / (reduction == Reduction::mean ? survey->count : 1);
  }

  /// Of logits whose largest is `top`. `below` is the sum of all of them less that.
  template <class R>
  POLYKERN_INLINE R loss(R top, R log_sum, R chosen, R below, int64_t classes) const {
    const R lse = top + log_sum;
    return log_sum + (smoothing < 1 ? R(1 - smoothing) * (top - chosen) : 0) -
           (smoothing > 0 ? R(smoothing) * below / classes : 0) +
           (z_loss != 0 ? R(z_loss) * lse * lse : 0);
  }
};

/// The softmax of some rows, for their losses or gradients or both.
struct Softmax {
  Tokens tokens;
  RowsView logits;
  RowsView grads = {};   ///< It may be `logits`.
  RowsView losses = {};  ///< A column, with a row for every token.
  /// With a list of tokens, the place in it of the first row. The gradients then lack the common
  /// factor, and are multiplied by `headroom` instead.
  int64_t first = 0;
  float headroom = 1;
  Strided<1> bias = {};
  const float* centers = nullptr;  ///< As a GEMM's epilogue leaves them.
  Condition needed = {};
};

/// Copies the listed tokens' rows from `first` on, and fills the rest of `to` with zeros.
struct Gather {
  Tokens tokens;
  RowsView from, to;
  int64_t first;
};

/// Applies the common factor to an early gradient.
struct Finish {
  Tokens tokens;
  RowsView early, grad;
  float headroom;
  bool by_token;  ///< Its rows are in the order of the list.
};

/// A chunk whose softmax is taken about the labels' logits. gpu/pivots.cu has the method.
struct Pivoted {
  Tokens tokens;
  RowsView rows, weight, exponentials;
  RowsView losses, grad_rows;
  int64_t first;
  gemm::Pivot* pivots;
  const float* sums;  ///< Of each span of the exponentials.
  float* factors;
  int64_t* overflowed;  ///< Becomes 1 if the chunk needs the ordinary softmax after all.
  Condition needed;
};

struct PivotSteps {
  void (*find_pivots)(const Pivoted&, const Context&);
  void (*sum_exponentials)(const Pivoted&, const Context&);
  /// To the rows and their gradients.
  void (*apply_factors)(const Pivoted&, const Context&);
};

struct Steps {
  void (*survey)(const Tokens&, const Context&);
  void (*softmax)(const Softmax&, const Context&);
  /// Reduces `losses` into `loss`. Without a reduction they are one, and it zeroes the ignored
  /// ones.
  void (*reduce)(const Tokens&, const RowsView& losses, const Strided<1>& loss, const Context&);
  void (*gather)(const Gather&, const Context&);
  void (*finish)(const Finish&, const Context&);
  void (*zero)(const RowsView& contiguous, const Context&);
  void (*multiply)(const gemm::Gemm&, const Context&, Workspace&);
  void (*sum_columns)(const math::ColumnSums&, const Context&);
  /// Makes the weight fit for all the GEMMs, once.
  RowsView (*stage)(const RowsView&, const Context&, Workspace&);
  /// How many of the GEMMs' tiles of 256 x 256 run at once.
  int (*tiles_at_once)();
  const PivotSteps* pivoted = nullptr;
};

template <Isa>
const Steps& cpu_steps();
const Steps& portable_steps();

}  // namespace polykern::cross_entropy
