#include <cmath>

#include "ops/rope/normed.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

int batch_axis(const Rope& op) { return op.time_major ? -3 : -4; }
int step_axis(const Rope& op) { return op.time_major ? -4 : -3; }

template <class Op>
void check_tables(const Op& op, const Checks& checks, int64_t length) {
  const int64_t columns = op.cos.size(-1), rotated = op.rotary_dim.value_or(op.q.size(-1));
  if (!op.rotary_dim && columns != rotated) {
    checks.fail(&op.rotary_dim, "must be given when cos is not D = ", rotated,
                " wide, since half a table and a half rotation look alike; got a width of ",
                columns);
  }
  if (columns != rotated && 2 * columns != rotated) {
    checks.fail(&op.cos, "must be ", rotated, " or ", rotated / 2,
                " wide (rotary_dim or half of it), got ", shape_of(op.cos));
  }

  if (op.cos.rank == 3 && op.positions)
    checks.fail(&op.cos, "must have shape [L,W] when positions is given, got ", shape_of(op.cos));
  if (op.cos.rank == 2 && !op.positions && op.cos.size(0) < length) {
    checks.fail(&op.cos, "must have at least S = ", length, " rows, got ", shape_of(op.cos));
  }
}

template <class Op>
void check_positions(const Op& op, const Checks& checks, int64_t length) {
  const auto host = op.cos ? checks.indices(op.positions) : std::nullopt;
  if (!host) return;
  const Strided<2> positions(host->view);
  for (int64_t row = 0; row < op.positions.size(-2); ++row) {
    for (int64_t step = 0; step < length; ++step) {
      const int64_t position = positions.integer(row, step);
      if (position < 0 || position >= op.cos.size(0)) {
        checks.fail(&op.positions, "must lie within the ", op.cos.size(0), " rows of cos, got ",
                    position, " in row ", row, " at step ", step);
      }
    }
  }
}

template <class Op>
void check_angles(const Op& op, const Checks& checks, int64_t length) {
  if (!(op.base > 0) || std::isinf(op.base)) {
    checks.fail(&op.base, "must be positive and finite, got ", op.base);
  }
  if (op.cos) check_tables(op, checks, length);
  check_positions(op, checks, length);
}

void check_normed(const NormRopeInputs& op, const Checks& checks) {
  check_angles(op, checks, op.q.size(-3));
  norm::check_eps(op.eps, checks);
  norm::check_offset(op.norm_offset, checks);
}

}  // namespace

rope::Call::Call(const Rope& op)
    : tensors{{op.q, op.q_out, op.q.size(-2)},
              {op.k, op.k_out, op.k ? op.k.size(-2) : 0},
              {op.v, op.v_out, op.v ? op.v.size(-2) : 0}},
      cos(op.cos),
      sin(op.sin),
      positions(op.positions),
      batch(op.q.size(batch_axis(op))),
      length(op.q.size(step_axis(op))),
      width(op.q.size(-1)),
      pairs(op.rotary_dim.value_or(width) / 2),
      table_rows(op.cos.size(-2)),
      base(op.base),
      interleaved(op.interleaved),
      transposed(op.transposed),
      tables(op.cos),
      half_tables(op.cos.size(-1) == pairs) {
  if (!op.time_major) return;
  for (Tensor& tensor : tensors) {
    std::swap(tensor.in.strides[0], tensor.in.strides[1]);
    std::swap(tensor.out.strides[0], tensor.out.strides[1]);
  }
}

template <>
void check(const Rope& op, Checks& checks) {
  checks.allow_in_place(op.q_out, op.q);
  checks.allow_in_place(op.k_out, op.k);
  checks.allow_in_place(op.v_out, op.v);
  check_angles(op, checks, op.q.size(step_axis(op)));
}

template <>
Kernels<Rope> kernels() {
  static constexpr Kernel<Rope> table[] = {
      POLYKERN_GPU_KERNEL("gpu_vector", rope::decline_gpu_vector, rope::run_gpu_vector)  //
      POLYKERN_GPU_KERNEL("gpu_strided", nullptr, rope::run_gpu_strided)                 //
      POLYKERN_CPU_KERNELS(rope::run_cpu)};
  return table;
}

template class Plan<Rope>;

template <>
void check(const NormRope& op, Checks& checks) {
  check_normed(op, checks);
}

template <>
void check(const NormRopeBackward& op, Checks& checks) {
  check_normed(op, checks);
  if (op.grad_k_weight) checks.together(op.grad_k_weight, op.grad_k_out);
  if (op.grad_v_weight) checks.together(op.grad_v_weight, op.grad_v_out);
}

POLYKERN_PASS(NormRope, rope::Normed);
POLYKERN_PASS(NormRopeBackward, rope::Normed);
POLYKERN_PLAN(NormRope, "gpu_rows", rope::run_normed_gpu, rope::run_normed_cpu);
POLYKERN_PLAN(NormRopeBackward, "gpu_rows", rope::run_normed_gpu, rope::run_normed_cpu);

}  // namespace polykern
