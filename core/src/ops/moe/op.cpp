#include <cstring>

#include "ops/moe/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

void check_matrix(const Checks& checks, const TensorView& view, const char* meaning) {
  checks.rank(view, 2, 2, meaning);
  checks.floating(view);
}

/// An [S,k] of -1 or indices below `limit`.
void check_choices(const Checks& checks, const TensorView& view, int64_t limit, const char* what) {
  checks.rank(view, 2, 2, "[S,k]");
  checks.integer(view);
  if (view.size(1) > kMoeMaxExperts) {
    checks.fail(&view, "must have at most ", kMoeMaxExperts, " choices a token, got ",
                shape_of(view));
  }
  const auto host = checks.indices(view);
  if (!host) return;
  const Strided<2> indices(host->view);
  for (int64_t token = 0; token < view.size(0); ++token) {
    for (int64_t choice = 0; choice < view.size(1); ++choice) {
      const int64_t index = indices.integer(token, choice);
      if (index < -1 || index >= limit) {
        checks.fail(&view, "must hold -1 or one of the ", limit, " ", what, ", got ", index,
                    " for token ", token);
      }
    }
  }
}

template <class Op>
void check_placement(const Op& op, const Checks& checks, int64_t experts, int64_t k, bool padded) {
  const int64_t tokens = op.x.size(0);
  // Rows are int32.
  if (tokens * k > INT32_MAX) {
    checks.fail(&op.x, "must make at most 2^31 - 1 choices, got ", tokens, " tokens of ", k);
  }
  if (op.capacity)
    checks.between(&op.capacity, *op.capacity, 0, padded ? INT32_MAX / experts : INT64_MAX);
  const int64_t rows = padded && op.capacity ? experts * *op.capacity : tokens * k;
  checks.dense(op.y, op.x.dtype, {rows, op.x.size(1)}, "[rows,D]");
  checks.dense(op.rows, DType::int32, {tokens, k}, "[S,k]");
  checks.dense(op.offsets, DType::int32, {experts + 1}, "[E+1]");
}

void check_combination(const MoeCombineInputs& op, const Checks& checks, const TensorView& out) {
  check_matrix(checks, op.y, "[rows,D]");
  check_choices(checks, op.rows, op.y.size(0), "rows of y");
  checks.floating(op.weights);
  checks.same_shape(op.weights, op.rows);
  checks.shape(out, {op.rows.size(0), op.y.size(1)}, "[S,D]");
  checks.same_dtype(out, op.y);
}

bool is_zero(const Strided<2>& floats, int64_t token, int64_t choice) {
  const int64_t bytes = size_of(floats.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(floats.data) + floats.offset(token, choice) * bytes,
              bytes);
  return (bits & ~(uint64_t{1} << (8 * bytes - 1))) == 0;
}

void check_rows_are_distinct(const MoeCombineInputs& op, const Checks& checks) {
  const auto host_rows = checks.indices(op.rows);
  if (!host_rows || op.y.elements() == 0) return;
  const auto host_weights = op.skip_zero_weights ? checks.indices(op.weights) : std::nullopt;
  const Strided<2> rows(host_rows->view), weights(host_weights ? host_weights->view : TensorView());
  std::vector<bool> used(op.y.size(0));
  for (int64_t token = 0; token < op.rows.size(0); ++token) {
    for (int64_t choice = 0; choice < op.rows.size(1); ++choice) {
      const int64_t row = rows.integer(token, choice);
      if (row < 0 || (weights && is_zero(weights, token, choice))) continue;
      if (used[row]) checks.fail(&op.rows, "must be distinct for a gradient, got ", row, " twice");
      used[row] = true;
    }
  }
}

}  // namespace

template <>
void check(const MoeDispatch& op, Checks& checks) {
  check_matrix(checks, op.x, "[S,D]");
  check_matrix(checks, op.gates, "[S,E]");
  const int64_t tokens = op.x.size(0), experts = op.gates.size(1);
  checks.shape(op.gates, {tokens, experts}, "[S,E]");
  if (experts < 1 || experts > kMoeMaxExperts) {
    checks.fail(&op.gates, "must have between 1 and ", kMoeMaxExperts, " experts, got ", experts);
  }
  checks.floating(op.bias);
  checks.shape(op.bias, {experts}, "[E]");
  checks.between(&op.k, op.k, 1, experts);
  check_placement(op, checks, experts, op.k, op.padded);
  checks.dense(op.weights, op.gates.dtype, {tokens, op.k}, "[S,k]");
  checks.dense(op.experts, DType::int32, {tokens, op.k}, "[S,k]");
  checks.dense(op.rows_by_choice, DType::int32, {op.k, tokens}, "[k,S]");
  checks.dense(op.choice_ends, DType::int64, {experts}, "[E]");
}

template <>
void check(const MoePermute& op, Checks& checks) {
  check_matrix(checks, op.x, "[S,D]");
  checks.between(&op.num_experts, op.num_experts, 1, kMoeMaxExperts);
  check_choices(checks, op.experts, op.num_experts, "experts");
  checks.shape(op.experts, {op.x.size(0), op.experts.size(1)}, "[S,k]");
  check_placement(op, checks, op.num_experts, op.experts.size(1), true);
}

template <>
void check(const MoeDispatchBackward& op, Checks& checks) {
  check_matrix(checks, op.gates, "[S,E]");
  check_matrix(checks, op.grad_y, "[rows,D]");
  check_choices(checks, op.rows, op.grad_y.size(0), "rows of y");
  check_choices(checks, op.experts, op.gates.size(1), "experts");
  const int64_t tokens = op.gates.size(0);
  checks.shape(op.rows, {tokens, op.rows.size(1)}, "[S,k]");
  checks.same_shape(op.experts, op.rows);
  checks.same_shape(op.weights, op.rows);
  checks.same_dtype(op.weights, op.gates);
  checks.like(op.grad_weights, op.weights);
  checks.dense(op.grad_x, op.grad_y.dtype, {tokens, op.grad_y.size(1)}, "[S,D]");
  checks.dense(op.grad_gates, op.gates.dtype, {tokens, op.gates.size(1)}, "[S,E]");
}

template <>
void check(const MoeCombine& op, Checks& checks) {
  check_combination(op, checks, op.out);
}

template <>
void check(const MoeCombineBackward& op, Checks& checks) {
  check_combination(op, checks, op.grad_out);
  check_rows_are_distinct(op, checks);
  checks.like(op.grad_y, op.y);
  checks.contiguous(op.grad_y);
  checks.together(op.weights, op.grad_weights);
  checks.like(op.grad_weights, op.weights);
}

POLYKERN_PLAN(MoeDispatch, "gpu_rows", moe::dispatch_gpu, moe::dispatch_cpu);
POLYKERN_PLAN(MoeDispatchBackward, "gpu_rows", moe::dispatch_backward_gpu,
              moe::dispatch_backward_cpu);
POLYKERN_PLAN(MoePermute, "gpu_rows", moe::permute_gpu, moe::permute_cpu);
POLYKERN_PLAN(MoeCombine, "gpu_rows", moe::combine_gpu, moe::combine_cpu);
POLYKERN_PLAN(MoeCombineBackward, "gpu_rows", moe::combine_backward_gpu, moe::combine_backward_cpu);

}  // namespace polykern
