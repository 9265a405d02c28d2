// The MoE kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/moe.h"
#include "runtime/faults.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern::moe {

/// Choosing each token's experts.
struct Selection {
  Strided<2> gates, weights;
  Strided<1> bias;
  int32_t* experts;
  int64_t tokens;
  int num_experts, k;

  explicit Selection(const MoeDispatch& op);
};

/// Giving each choice a row, and copying its token there.
struct Placement {
  Strided<2> x, y, experts;
  Strided<2> weights;  // Zeroed where a choice is dropped.
  int32_t *rows, *offsets, *rows_by_choice;
  int64_t* choice_ends;
  int64_t tokens, width;
  int num_experts, k, capacity, y_rows;
  bool padded;  // Each expert has `capacity` rows, and choices queue by rank and then token.
  bool fills_all_rows;

  explicit Placement(const MoeDispatch& op);
  explicit Placement(const MoePermute& op);

  POLYKERN_INLINE int choices() const { return tokens * k; }

  /// Notes the row of a choice, or -1.
  POLYKERN_INLINE void assign(int64_t token, int choice, int row) const {
    rows[token * k + choice] = row;
    if (rows_by_choice) rows_by_choice[choice * tokens + token] = row < 0 ? 0 : row;
  }

 private:
  Placement(const TensorView& x, const TensorView& experts, int64_t num_experts,
            std::optional<int64_t> capacity, const TensorView& y, const TensorView& rows,
            const TensorView& offsets);
};

/// Summing each token's rows.
struct Combination {
  enum class Weights { as_given, skip_zero, one_if_positive };

  Strided<2> y, weights, rows;
  Strided<2> out;  // Or its gradient.
  int64_t tokens, width, y_rows;
  int k;
  Weights rule;

  Combination(const MoeCombineInputs& op, const TensorView& out);
  explicit Combination(const MoeDispatchBackward& op);

  /// Also false for a bad index, with which a GPU runs on.
  POLYKERN_INLINE bool exists(int64_t row) const { return uint64_t(row) < uint64_t(y_rows); }

  /// Whether a choice with this weight counts, and if so by how much.
  template <class R>
  POLYKERN_INLINE bool counts(R& weight) const {
    if (rule != Weights::one_if_positive) return rule == Weights::as_given || weight != 0;
    const bool positive = weight > 0;
    weight = 1;
    return positive;
  }

  /// A weight's gradient. A skipped choice keeps its own, unless its row would leak a NaN.
  template <class R>
  POLYKERN_INLINE static R weight_grad(R dot, bool counted) {
    return counted || dot - dot == 0 ? dot : 0;
  }
};

/// Sending the weights' gradients back to the gates that they came from.
struct GateGrads {
  Strided<2> weights, rows, experts, grad_weights, grad_gates;
  int64_t tokens;
  int num_experts, k;
  bool positive_only;

  explicit GateGrads(const MoeDispatchBackward& op);
};

template <Isa>
void dispatch_cpu(const MoeDispatch& op, const Context& context, Workspace& workspace);
template <Isa>
void permute_cpu(const MoePermute& op, const Context& context, Workspace& workspace);
template <Isa>
void dispatch_backward_cpu(const MoeDispatchBackward& op, const Context& context,
                           Workspace& workspace);
template <Isa>
void combine_cpu(const MoeCombine& op, const Context& context, Workspace& workspace);
template <Isa>
void combine_backward_cpu(const MoeCombineBackward& op, const Context& context,
                          Workspace& workspace);

void dispatch_gpu(const MoeDispatch& op, const Context& context, Workspace& workspace);
void permute_gpu(const MoePermute& op, const Context& context, Workspace& workspace);
/// For another operator, which bad choices are reported under.
void permute_gpu_for(const MoePermute& op, const Faults& faults, const Context& context,
                     Workspace& workspace);
void dispatch_backward_gpu(const MoeDispatchBackward& op, const Context& context,
                           Workspace& workspace);
void combine_gpu(const MoeCombine& op, const Context& context, Workspace& workspace);
void combine_backward_gpu(const MoeCombineBackward& op, const Context& context,
                          Workspace& workspace);

}  // namespace polykern::moe
