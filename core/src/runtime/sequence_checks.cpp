#include "runtime/sequence_checks.h"

#include <unordered_set>

#include "runtime/sequences.h"

namespace polykern {
namespace {

void check_bounds(const Checks& checks, const TensorView& valid, int64_t length) {
  const auto host = checks.indices(valid);
  if (!host) return;
  const Strided<2> bounds(host->view);
  for (int64_t row = 0; row < valid.size(0); ++row) {
    const int64_t begin = bounds.integer(row, 0), end = bounds.integer(row, 1);
    if (begin < 0 || end < begin || end > length) {
      checks.fail(&valid, "must hold 0 <= first <= end <= ", length, ", got (", begin, ", ", end,
                  ") in row ", row);
    }
  }
}

}  // namespace

Axis batch_axis(const Size& B, const TensorView& tokens, int rank, const TensorView& cu_seqlens) {
  return when(!given(cu_seqlens) || rank <= rank_of(tokens), B);
}

Size declare_packing(Declaration& declare, const OptionalInput& cu_seqlens,
                     const TensorView& tokens, const Size& B) {
  const Expression offsets = axis_of(cu_seqlens, 0);
  const Size N("N", either(given(cu_seqlens), either(offsets == 0, 0, offsets - 1), B));
  declare.require(tokens, !given(cu_seqlens) || B == 1,
                  "must be one packed row when cu_seqlens is given, got {} rows", {B});
  declare.tensor(cu_seqlens, kIndex, {N + 1}).spelled("[N+1]");
  return N;
}

void declare_padding(Declaration& declare, const OptionalInput& valid, const Size& B,
                     const Expression& packed) {
  declare.require(valid, !packed || !given(valid),
                  "must be None when cu_seqlens is given, got a tensor");
  declare.tensor(valid, kIndex, {B, 2});
}

void limit_head_size(Declaration& declare, const TensorView& heads, const Size& size,
                     int64_t most) {
  declare.require(heads, size <= most, "must have a head size of at most {}, got {}", {most, size});
}

void check_offsets(const Checks& checks, const TensorView& given, int64_t length,
                   const char* what) {
  const auto host = checks.indices(given);
  if (!host) return;
  const Strided<1> offsets(host->view);
  if (offsets.integer(0) != 0) checks.fail(&given, "must start at 0, got ", offsets.integer(0));
  for (int64_t i = 1; i < given.size(0); ++i) {
    if (offsets.integer(i) < offsets.integer(i - 1) || offsets.integer(i) > length) {
      checks.fail(&given, "must never fall and must stay within the ", length, " ", what, ", got ",
                  offsets.integer(i), " after ", offsets.integer(i - 1), " at index ", i);
    }
  }
}

void check_sequences(const Checks& checks, int64_t length, const TensorView& cu_seqlens,
                     const TensorView& valid) {
  check_offsets(checks, cu_seqlens, length, "tokens");
  check_bounds(checks, valid, length);
}

void check_state_indices(const Checks& checks, const TensorView& state_indices,
                         const TensorView& state) {
  const auto host = checks.indices(state_indices);
  if (!host) return;
  const Strided<1> indices(host->view);
  std::unordered_set<int64_t> seen;
  for (int64_t i = 0; i < state_indices.size(0); ++i) {
    const int64_t row = indices.integer(i);
    if (row < -1 || row >= state.size(0)) {
      checks.fail(&state_indices, "must be -1 or one of the ", state.size(0),
                  " rows of state, got ", row, " at index ", i);
    }
    if (row >= 0 && !seen.insert(row).second) {
      checks.fail(&state_indices, "must be distinct, got ", row, " twice");
    }
  }
}

}  // namespace polykern
