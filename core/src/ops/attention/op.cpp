#include <algorithm>
#include <array>
#include <cmath>

#include "ops/attention/kernels.h"
#include "runtime/denormals.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

/// The sizes that a call's tensors must agree on.
class AttentionChecks {
 public:
  /// `rows` is what k's first axis must be, if it has four.
  AttentionChecks(const AttentionScoring& op, const TensorView& k, const TensorView& v,
                  int64_t rows, const Checks& checks)
      : op_(op), v_(v), checks_(checks) {
    checks.floating(op.q);
    for (const TensorView* view : {&k, &v}) {
      checks.rank(*view, op.q.rank, op.q.rank, "[B,Sk,Hk,D], with as many axes as q");
      checks.same_dtype(*view, op.q);
    }
    const int64_t heads = op.q.size(-2), key_heads = k.size(-2);
    tokens(k, rows, k.size(-3), key_heads, op.q.size(-1), "[B,Sk,Hk,D]");
    tokens(v, rows, k.size(-3), key_heads, v.size(-1), "[B,Sk,Hk,Dv]");
    if (key_heads > heads || (key_heads ? heads % key_heads : heads) != 0) {
      checks.fail(&k, "must have a number of heads that divides q's ", heads, ", got ", key_heads);
    }
    for (const TensorView* view : {static_cast<const TensorView*>(&op.q), &v}) {
      if (view->size(-1) <= kAttentionMaxHeadSize) continue;
      checks.fail(view, "must have a head size of at most ", kAttentionMaxHeadSize, ", got ",
                  view->size(-1));
    }
    for (const TensorView* view : {static_cast<const TensorView*>(&op.q), &k}) {
      const int64_t group = view == &k ? 1 : heads / greater<int64_t>(key_heads, 1);
      positions(*view, view->size(-3) * group);
    }
    if (op.scale && !std::isfinite(*op.scale))
      checks.fail(&op.scale, "must be finite, got ", *op.scale);
    if (!(op.softcap >= 0) || std::isinf(static_cast<float>(op.softcap))) {
      checks.fail(&op.softcap, "must be finite and at least 0, got ", op.softcap);
    }
  }

  /// GPU kernels count positions in 32 bits.
  void positions(const TensorView& view, int64_t count) const {
    constexpr int64_t kMost = 1'000'000'000;
    if (view.device.device_type == kDLCPU || count <= kMost) return;
    checks_.fail(&view, "must give a key head at most ", kMost, " positions on a GPU, got ", count);
  }

  void slopes(int64_t sequences) const {
    const TensorView& view = op_.alibi_slopes;
    checks_.floating(view);
    if (view.rank == 2) return checks_.shape(view, {sequences, op_.q.size(-2)}, "[B,H]");
    checks_.shape(view, {op_.q.size(-2)}, "[H]");
  }

  void out(const TensorView& view) const {
    tokens(view, op_.q.size(-4), op_.q.size(-3), op_.q.size(-2), v_.size(-1), "[B,Sq,H,Dv]");
    checks_.same_dtype(view, op_.q);
  }

  void lse(const TensorView& view) const {
    const TensorView& q = op_.q;
    checks_.dtype(view, accumulator_of(q.dtype));
    if (q.rank == 3) return checks_.shape(view, {q.size(1), q.size(0)}, "[H,total]");
    checks_.shape(view, {q.size(0), q.size(2), q.size(1)}, "[B,H,Sq]");
  }

 private:
  void tokens(const TensorView& view, int64_t rows, int64_t length, int64_t heads, int64_t size,
              const char* meaning) const {
    if (op_.q.rank == 3) return checks_.shape(view, {length, heads, size}, meaning);
    checks_.shape(view, {rows, length, heads, size}, meaning);
  }

  const AttentionScoring& op_;
  const TensorView& v_;
  const Checks& checks_;
};

void check_mask(const AttentionInputs& op, const Checks& checks) {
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

AttentionChecks check_inputs(const AttentionInputs& op, const Checks& checks) {
  checks.together(op.cu_seqlens_q, op.cu_seqlens_k);
  checks.rank(op.q, op.cu_seqlens_q ? 3 : 4, 4, "[B,Sq,H,D], or [total,H,D] with cu_seqlens_q");
  const int64_t rows = op.q.size(-4);
  const AttentionChecks sizes(op, op.k, op.v, rows, checks);
  sizes.slopes(check_sequences(checks, op.q, rows, op.q.size(-3), op.cu_seqlens_q, {}).count);
  checks.same_shape(op.cu_seqlens_k, op.cu_seqlens_q);
  check_sequences(checks, op.k, rows, op.k.size(-3), op.cu_seqlens_k, op.valid);
  check_mask(op, checks);
  if (!(op.dropout >= 0 && op.dropout < 1)) {
    checks.fail(&op.dropout, "must be at least 0 and below 1, got ", op.dropout);
  }
  checks.integer(op.seed);
  if (op.seed && op.seed.elements() != 1)
    checks.fail(&op.seed, "must hold one integer, got ", shape_of(op.seed));
  return sizes;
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

void check_cache_indices(const AttentionDecode& op, const Checks& checks) {
  const auto lengths = checks.indices(op.cache_seqlens), table = checks.indices(op.block_table);
  const int64_t added = op.k ? op.k.size(1) : 0, capacity = attention::cache_capacity(op);
  const int64_t page_size = op.k_cache.size(1);
  std::vector<std::array<int64_t, 3>> runs;
  for (int64_t row = 0; lengths && row < op.q.size(0); ++row) {
    const int64_t length = Strided<1>(lengths->view).integer(row);
    if (length < 0 || length > capacity - added) {
      checks.fail(&op.cache_seqlens, "must leave room for ", added, " new tokens among ", capacity,
                  ", got ", length, " in row ", row);
    }
    for (int64_t i = 0; table && i * page_size < length + added; ++i) {
      const int64_t page = Strided<2>(table->view).integer(row, i), first = length - i * page_size;
      if (added && first < page_size)
        runs.push_back({page, greater<int64_t>(first, 0), lesser(first + added, page_size)});
      if (page >= 0 && page < op.k_cache.size(0)) continue;
      checks.fail(&op.block_table, "must name one of the ", op.k_cache.size(0), " pages, got ",
                  page, " at (", row, ", ", i, ")");
    }
  }
  check_slots_are_distinct(op, runs, checks);
}

template <class Op>
struct Entries {
  using Pass = std::conditional_t<std::is_same_v<Op, AttentionBackward>, attention::Backward,
                                  attention::Forward>;

  template <Isa isa>
  static void cpu(const Op& op, const Context& context, Workspace& workspace) {
    const FlushDenormals flushing;
    if constexpr (std::is_same_v<Op, AttentionBackward>) {
      attention::backward_cpu<isa>(Pass(op), context, workspace);
    } else {
      attention::forward_cpu<isa>(Pass(op), context, workspace);
    }
  }

  template <auto kernel>
  static void gpu(const Op& op, const Context& context, Workspace& workspace) {
    Pass pass(op);
    pass.faults = Faults::of<Op>(context);
    kernel(pass, context, workspace);
  }

  static const char* decline_split(const Op& op) { return attention::why_not_split(Pass(op)); }
  static const char* decline_hopper(const Op& op) {
    return attention::why_not_hopper(Pass(op), op.q.device.device_id);
  }
};

#define POLYKERN_TILED_AND_CPU_KERNELS(Op, hopper, portable)                        \
  POLYKERN_CUDA_KERNEL("gpu_hopper", Entries<Op>::decline_hopper,                   \
                       Entries<Op>::template gpu<hopper>)                           \
  POLYKERN_GPU_KERNEL("gpu_portable", nullptr, Entries<Op>::template gpu<portable>) \
  POLYKERN_CPU_KERNELS(Entries<Op>::template cpu)

template <class Op>
Kernels<Op> forward_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_GPU_KERNEL("gpu_split", Entries<Op>::decline_split,
                          Entries<Op>::template gpu<attention::forward_split>)
          POLYKERN_TILED_AND_CPU_KERNELS(Op, attention::forward_hopper,
                                         attention::forward_portable)};
  return table;
}

}  // namespace

template <>
void check(const Attention& op, Checks& checks) {
  const AttentionChecks sizes = check_inputs(op, checks);
  sizes.out(op.out);
  sizes.lse(op.lse);
  sizes.lse(op.lse_rest);
}

template <>
void check(const AttentionBackward& op, Checks& checks) {
  const AttentionChecks sizes = check_inputs(op, checks);
  sizes.out(op.out);
  sizes.out(op.grad_out);
  sizes.lse(op.lse);
  sizes.lse(op.lse_rest);
  sizes.lse(op.grad_lse);
  checks.like(op.grad_q, op.q);
  checks.like(op.grad_k, op.k);
  checks.like(op.grad_v, op.v);
}

template <>
void check(const AttentionDecode& op, Checks& checks) {
  checks.rank(op.q, 4, 4, "[B,Sq,H,D]");
  checks.rank(op.k_cache, 4, 4, "[B,Smax,Hk,D], or [pages,page,Hk,D] with block_table");
  const int64_t rows = op.q.size(0), page = op.k_cache.size(1);
  const AttentionChecks sizes(op, op.k_cache, op.v_cache,
                              op.block_table ? op.k_cache.size(0) : rows, checks);
  sizes.slopes(rows);
  sizes.out(op.out);
  sizes.lse(op.lse);
  checks.together(op.k, op.v);
  if (!op.k) checks.only_read(op.k_cache), checks.only_read(op.v_cache);
  checks.rank(op.k, 4, 4, "[B,T,Hk,D]");
  for (const auto& [added, cache] : {std::pair{&op.k, &op.k_cache}, {&op.v, &op.v_cache}}) {
    if (*added)
      checks.shape(*added, {rows, op.k.size(1), cache->size(2), cache->size(3)}, "[B,T,Hk,D]");
    checks.same_dtype(*added, op.q);
  }
  checks.integer(op.cache_seqlens);
  checks.shape(op.cache_seqlens, {rows}, "[B]");
  if (op.block_table) {
    checks.integer(op.block_table);
    checks.shape(op.block_table, {rows, op.block_table.size(-1)}, "[B,most pages]");
    sizes.positions(op.block_table, attention::cache_capacity(op));
    if (page == 0 || (page % 16 && op.block_table.size(1) > 1))
      checks.fail(&op.k_cache, "must have pages of a multiple of 16 tokens, got ", page);
  }
  check_sequences(checks, op.q, rows, attention::cache_capacity(op), {}, op.valid);
  check_cache_indices(op, checks);
}

template <>
Kernels<Attention> kernels() {
  return forward_kernels<Attention>();
}

template <>
Kernels<AttentionBackward> kernels() {
  static constexpr Kernel<AttentionBackward> table[] = {POLYKERN_TILED_AND_CPU_KERNELS(
      AttentionBackward, attention::backward_hopper, attention::backward_portable)};
  return table;
}

template <>
Kernels<AttentionDecode> kernels() {
  return forward_kernels<AttentionDecode>();
}

template class Plan<Attention>;
template class Plan<AttentionBackward>;
template class Plan<AttentionDecode>;

}  // namespace polykern
