#include <cstring>

#include "ops/moe/checks.h"
#include "ops/moe/kernels.h"
#include "runtime/kernel.h"

namespace polykern {

void moe::check_choices(const Checks& checks, const TensorView& view, int64_t limit,
                        const char* what) {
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

namespace {

using moe::check_choices;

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
void check(const MoeDispatch&, Checks&) {}

template <>
void check(const MoePermute& op, Checks& checks) {
  check_choices(checks, op.experts, op.num_experts, "experts");
}

template <>
void check(const MoeDispatchBackward& op, Checks& checks) {
  check_choices(checks, op.rows, op.grad_y.size(0), "rows of y");
  check_choices(checks, op.experts, op.gates.size(1), "experts");
}

template <>
void check(const MoeCombine& op, Checks& checks) {
  check_choices(checks, op.rows, op.y.size(0), "rows of y");
}

template <>
void check(const MoeCombineBackward& op, Checks& checks) {
  check_choices(checks, op.rows, op.y.size(0), "rows of y");
  check_rows_are_distinct(op, checks);
}

POLYKERN_PLAN(MoeDispatch, "gpu_rows", moe::dispatch_gpu, moe::dispatch_cpu);
POLYKERN_PLAN(MoeDispatchBackward, "gpu_rows", moe::dispatch_backward_gpu,
              moe::dispatch_backward_cpu);
POLYKERN_PLAN(MoePermute, "gpu_rows", moe::permute_gpu, moe::permute_cpu);
POLYKERN_PLAN(MoeCombine, "gpu_rows", moe::combine_gpu, moe::combine_cpu);
POLYKERN_PLAN(MoeCombineBackward, "gpu_rows", moe::combine_backward_gpu, moe::combine_backward_cpu);

}  // namespace polykern
