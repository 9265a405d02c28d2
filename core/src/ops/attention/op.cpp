#include <algorithm>
#include <array>
#include <cmath>

#include "ops/attention/kernels.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

namespace polykern {

POLYKERN_PASS(Attention, attention::Forward);
POLYKERN_PASS(AttentionDecode, attention::Forward);
POLYKERN_PASS(AttentionBackward, attention::Backward);

namespace {

/// GPU kernels count positions in 32 bits.
void check_positions(const TensorView& view, int64_t count, const Checks& checks) {
  constexpr int64_t kMost = 1'000'000'000;
  if (view.device.device_type == kDLCPU || count <= kMost) return;
  checks.fail(&view, "must give a key head at most ", kMost, " positions on a GPU, got ", count);
}

void check_scoring(const AttentionScoring& op, const TensorView& k, const Checks& checks) {
  const int64_t group = op.q.size(-2) / greater<int64_t>(k.size(-2), 1);
  check_positions(op.q, op.q.size(-3) * group, checks);
  check_positions(k, k.size(-3), checks);
  if (op.scale && !std::isfinite(*op.scale))
    checks.fail(&op.scale, "must be finite, got ", *op.scale);
  if (!(op.softcap >= 0) || std::isinf(static_cast<float>(op.softcap)))
    checks.fail(&op.softcap, "must be finite and at least 0, got ", op.softcap);
}

void check_mask(const AttentionInputs& op, const Checks& checks) {
  if (op.mask_needs_grad && (!op.mask || op.mask.dtype == DType::bool8))
    checks.fail(&op.mask, "must be floating to have a gradient");
  if (!op.mask) return;
  if (op.cu_seqlens_q)
    checks.fail(&op.mask, "must be None when cu_seqlens_q is given, got a tensor");
  if (op.mask.dtype != DType::bool8) checks.floating(op.mask);
  const int64_t whole[] = {op.q.size(0), op.q.size(2), op.q.size(1), op.k.size(1)};
  bool fits = op.mask.rank <= 4;
  for (int axis = 0; axis < 4; ++axis) {
    fits &= op.mask.size(axis - 4) == 1 || op.mask.size(axis - 4) == whole[axis];
  }
  if (!fits) {
    checks.fail(&op.mask, "must broadcast to [B,H,Sq,Sk] = ", Shape{whole}, ", got ",
                shape_of(op.mask));
  }
}

void check_inputs(const AttentionInputs& op, int64_t keys, const Checks& checks) {
  check_scoring(op, op.k, checks);
  check_sequences(checks, op.q.size(-3), op.cu_seqlens_q, {});
  check_sequences(checks, keys, op.cu_seqlens_k, op.valid);
  check_mask(op, checks);
  if (!(op.dropout >= 0 && op.dropout < 1)) {
    checks.fail(&op.dropout, "must be at least 0 and below 1, got ", op.dropout);
  }
  if (op.seed && op.seed.elements() != 1)
    checks.fail(&op.seed, "must hold one integer, got ", shape_of(op.seed));
}

/// Each run holds a page, and the first slot and the end of a row's new tokens there.
void check_slots_are_distinct(const AttentionDecode& op, std::vector<std::array<int64_t, 3>>& runs,
                              const Checks& checks) {
  std::ranges::sort(runs);
  for (size_t i = 1; i < runs.size(); ++i) {
    if (runs[i][0] != runs[i - 1][0] || runs[i][1] >= runs[i - 1][2]) continue;
    checks.fail(&op.block_table, "must not make two new tokens share a slot of a page, got slot ",
                runs[i][1], " of page ", runs[i][0], " twice");
  }
}

void check_pages(const TensorView& cache, const TensorView& block_table, const Checks& checks) {
  if (!block_table) return;
  check_positions(block_table, attention::cache_capacity(cache, block_table), checks);
  const int64_t page = cache.size(1);
  if (page == 0 || (page % 16 && block_table.size(1) > 1))
    checks.fail(&cache, "must have pages of a multiple of 16 tokens, got ", page);
}

/// Gives the page at this place of `table`, which is the host's copy of `block_table`.
int64_t checked_page(const TensorView& cache, const TensorView& block_table,
                     const HostIndices& table, int64_t row, int64_t column, const Checks& checks) {
  const int64_t page = Strided<2>(table.view).integer(row, column);
  if (page < 0 || page >= cache.size(0)) {
    checks.fail(&block_table, "must name one of the ", cache.size(0), " pages, got ", page, " at (",
                row, ", ", column, ")");
  }
  return page;
}

void check_paged_sequences(const Attention& op, const Checks& checks) {
  const auto offsets = checks.indices(op.cu_seqlens_k), table = checks.indices(op.block_table);
  const int64_t capacity = attention::cache_capacity(op.k, op.block_table);
  for (int64_t n = 0; offsets && n + 1 < op.cu_seqlens_k.size(0); ++n) {
    const Strided<1> ends(offsets->view);
    const int64_t length = ends.integer(n + 1) - ends.integer(n);
    if (length > capacity) {
      checks.fail(&op.cu_seqlens_k, "must give no sequence more than the ", capacity,
                  " keys that its pages hold, got ", length);
    }
    for (int64_t i = 0; table && i * op.k.size(1) < length; ++i)
      checked_page(op.k, op.block_table, *table, n, i, checks);
  }
}

void check_cache_indices(const AttentionDecode& op, const Checks& checks) {
  const auto lengths = checks.indices(op.cache_seqlens), table = checks.indices(op.block_table);
  const int64_t added = op.k ? op.k.size(1) : 0,
                capacity = attention::cache_capacity(op.k_cache, op.block_table);
  const int64_t page_size = op.k_cache.size(1);
  std::vector<std::array<int64_t, 3>> runs;
  for (int64_t row = 0; lengths && row < op.q.size(0); ++row) {
    const int64_t length = Strided<1>(lengths->view).integer(row);
    if (length < 0 || length > capacity - added) {
      checks.fail(&op.cache_seqlens, "must leave room for ", added, " new tokens among ", capacity,
                  ", got ", length, " in row ", row);
    }
    for (int64_t i = 0; table && i * page_size < length + added; ++i) {
      const int64_t page = checked_page(op.k_cache, op.block_table, *table, row, i, checks),
                    first = length - i * page_size;
      if (added && first < page_size)
        runs.push_back({page, greater<int64_t>(first, 0), lesser(first + added, page_size)});
    }
  }
  check_slots_are_distinct(op, runs, checks);
}

template <class Op>
const char* decline_split(const Op& op) {
  return attention::why_not_split(attention::Forward(op));
}

template <class Op>
const char* decline_hopper(const Op& op) {
  return attention::why_not_hopper(typename PassOf<Op>::type(op), op.q.device.device_id);
}

// clang-format off
#define POLYKERN_TILED_AND_CPU_KERNELS                                          \
  POLYKERN_CUDA_KERNEL("gpu_hopper", decline_hopper<Op>, attention::run_hopper) \
  POLYKERN_GPU_KERNEL("gpu_portable", nullptr, attention::run_portable)         \
  POLYKERN_CPU_KERNELS(attention::run_cpu)

template <class Op>
Kernels<Op> forward_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_GPU_KERNEL("gpu_split", decline_split<Op>, attention::forward_split)
      POLYKERN_TILED_AND_CPU_KERNELS};
  return table;
}
// clang-format on

template <class Op>
Kernels<Op> backward_kernels() {
  static constexpr Kernel<Op> table[] = {POLYKERN_TILED_AND_CPU_KERNELS};
  return table;
}

}  // namespace

template <>
void check(const Attention& op, Checks& checks) {
  check_inputs(op, op.block_table ? attention::Inputs::kUnbounded : op.k.size(-3), checks);
  check_pages(op.k, op.block_table, checks);
  if (op.block_table) check_paged_sequences(op, checks);
}

template <>
void check(const AttentionBackward& op, Checks& checks) {
  check_inputs(op, op.k.size(-3), checks);
}

template <>
void check(const AttentionDecode& op, Checks& checks) {
  check_scoring(op, op.k_cache, checks);
  if (!op.k) checks.only_read(op.k_cache), checks.only_read(op.v_cache);
  check_pages(op.k_cache, op.block_table, checks);
  check_sequences(checks, attention::cache_capacity(op.k_cache, op.block_table), {}, op.valid);
  check_cache_indices(op, checks);
}

POLYKERN_PLAN_WITH(Attention, forward_kernels);
POLYKERN_PLAN_WITH(AttentionDecode, forward_kernels);
POLYKERN_PLAN_WITH(AttentionBackward, backward_kernels);

}  // namespace polykern
