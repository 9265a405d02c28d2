// Attention's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/attention.h"
#include "runtime/isa.h"
#include "runtime/sequences.h"
#include "runtime/workspace.h"

namespace polykern::attention {

/// Where one sequence lies. `present` counts from the sequence's first key.
struct Place {
  int64_t sequence, row;
  int64_t first_query, queries, first_key, keys;
  Span present;
};

/// Tokens are indexed [row, step, head, channel], and `lse` [row, head, step].
struct Inputs {
  static constexpr bool kFlushesDenormals = true;

  /// Wider than any sequence, yet safe to add to a position.
  static constexpr int64_t kUnbounded = int64_t{1} << 61;

  Sequences query_sequences, key_sequences;
  int64_t heads, key_heads, group;
  int size, value_size;
  Strided<4> q, k, v, mask;
  Strided<2> alibi_slopes;
  Strided<1> sinks, seed;
  double scale, softcap, dropout = 0;
  int64_t left, right, fixed_seed = 0;
  bool top_left = false, deterministic = false;

  Faults faults = {};  ///< On a GPU.

  // Only in a forward pass.
  Strided<1> cache_seqlens;
  Strided<2> block_table;
  int64_t pages = 0, page_size = 0, capacity = 0, appended = 0;

  explicit Inputs(const AttentionInputs& op);
  explicit Inputs(const AttentionDecode& op);

  /// Inside the tensors whatever the indices hold, since a GPU runs on with bad ones.
  POLYKERN_INLINE Place place(int64_t sequence) const {
    const Span queries = query_sequences.span(sequence), used = seen_span(sequence);
    Span keys = key_sequences.packed() ? used : Span{0, key_sequences.length};
    if (cache_seqlens) {
      // A row with a bad length has no keys, so that no page is blamed for it.
      const int64_t before = cache_seqlens.integer(sequence);
      keys.end = before < 0 || before > keys.end - appended ? 0 : before + appended;
    }
    return {sequence,
            query_sequences.row_of(sequence),
            queries.begin,
            queries.end - queries.begin,
            keys.begin,
            keys.end - keys.begin,
            {used.begin - keys.begin, lesser(used.end, keys.end) - keys.begin}};
  }

  /// Reports a sequence's bad bounds or length. `prepare_forward` checks the offsets.
  POLYKERN_INLINE void check_row(int64_t row) const {
    if (key_sequences.valid) key_sequences.check(row, faults);
    if (const Span keys = key_sequences.span(row); page_size && keys.end - keys.begin > capacity)
      faults.report(Fault::paged_length, keys.end - keys.begin);
    if (!cache_seqlens) return;
    const int64_t before = cache_seqlens.integer(row);
    if (before < 0 || before > key_sequences.length - appended)
      faults.report(Fault::cache_seqlens, before);
  }

  POLYKERN_INLINE bool check_page(int64_t page) const {
    const bool exists = page >= 0 && page < pages;
    if (!exists) faults.report(Fault::page, page);
    return exists;
  }

  POLYKERN_INLINE int64_t diagonal(const Place& at, int64_t query) const {
    return top_left ? query : query + at.keys - at.queries;
  }

  /// The keys that a query sees, before any mask. It may end before it begins.
  POLYKERN_INLINE Span visible(const Place& at, int64_t query) const {
    const int64_t middle = diagonal(at, query);
    return {greater(at.present.begin, middle - left), lesser(at.present.end, middle + right + 1)};
  }

  POLYKERN_INLINE uint64_t dropout_seed() const {
    return uint64_t(fixed_seed) + (seed ? seed.integer(0) : 0);
  }

  /// Of a key's first channel, in k, v or their gradients.
  POLYKERN_INLINE int64_t key_offset(const Strided<4>& tensor, const Place& at, int64_t key,
                                     int64_t head) const {
    if (!block_table) return tensor.offset(at.row, at.first_key + key, head, 0);
    const int64_t page =
        clamped<int64_t>(block_table.integer(at.sequence, key / page_size), 0, pages - 1);
    return tensor.offset(page, key % page_size, head, 0);
  }

 private:
  /// Paged keys count from 0.
  POLYKERN_INLINE Span seen_span(int64_t sequence) const {
    const Span keys = key_sequences.span(sequence);
    if (!key_sequences.packed() || !page_size) return keys;
    return {0, keys.end - keys.begin > capacity ? 0 : keys.end - keys.begin};
  }

  Inputs(const AttentionScoring& op, const TensorView& k, const TensorView& v, int64_t key_length,
         const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k);
};

struct Forward : Inputs {
  Strided<4> out, new_k, new_v;
  Strided<3> lse, lse_rest;

  explicit Forward(const Attention& op);
  explicit Forward(const AttentionDecode& op);
};

struct Backward : Inputs {
  Strided<4> out, grad_out, grad_q, grad_k, grad_v;
  Strided<3> lse, lse_rest, grad_lse;
  Strided<1> grad_sinks, grad_mask;  ///< The mask's is flat.
  int64_t mask_shape[4];             ///< Of its gradient, or zeros without one.

  explicit Backward(const AttentionBackward& op);

  int64_t mask_elements() const {
    return mask_shape[0] * mask_shape[1] * mask_shape[2] * mask_shape[3];
  }
};

/// The most tokens that a sequence can have in the cache.
int64_t cache_capacity(const TensorView& cache, const TensorView& block_table);

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace);
template <Isa>
void forward_split_cpu(const Forward& pass, const Context& context, Workspace& workspace);
template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace);

void forward_split(const Forward& pass, const Context& context, Workspace& workspace);
void run_hopper(const Forward& pass, const Context& context, Workspace& workspace);
void run_portable(const Forward& pass, const Context& context, Workspace& workspace);
void run_hopper(const Backward& pass, const Context& context, Workspace& workspace);
void run_portable(const Backward& pass, const Context& context, Workspace& workspace);

/// Why these kernels won't take the arguments, or null if they will.
const char* why_not_split(const Inputs& in);
const char* why_not_hopper(const Forward& pass, int device);
const char* why_not_hopper(const Backward& pass, int device);

}  // namespace polykern::attention
