#include "runtime/sequences.h"

#include "runtime/checks.h"

namespace polykern {
namespace {

void check_offsets(const Checks& checks, const TensorView& cu_seqlens, int64_t length) {
  const auto host = checks.indices(cu_seqlens);
  if (!host) return;
  const Strided<1> offsets(host->view);
  if (offsets.integer(0) != 0)
    checks.fail(&cu_seqlens, "must start at 0, got ", offsets.integer(0));
  for (int64_t i = 1; i < cu_seqlens.size(0); ++i) {
    if (offsets.integer(i) < offsets.integer(i - 1) || offsets.integer(i) > length) {
      checks.fail(&cu_seqlens, "must never fall and must stay within the ", length, " tokens, got ",
                  offsets.integer(i), " after ", offsets.integer(i - 1), " at index ", i);
    }
  }
}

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

Sequences check_sequences(const Checks& checks, const TensorView& tokens, int64_t rows,
                          int64_t length, const TensorView& cu_seqlens, const TensorView& valid) {
  if (cu_seqlens) {
    if (valid) checks.fail(&valid, "must be None when cu_seqlens is given, got a tensor");
    if (rows != 1) {
      checks.fail(&tokens, "must be one packed row when cu_seqlens is given, got ",
                  shape_of(tokens));
    }
    checks.integer(cu_seqlens);
    if (cu_seqlens.rank != 1 || cu_seqlens.size(0) == 0) {
      checks.fail(&cu_seqlens, "must have shape [N+1], got ", shape_of(cu_seqlens));
    }
    check_offsets(checks, cu_seqlens, length);
  }
  checks.integer(valid);
  checks.shape(valid, {rows, 2}, "[B,2]");
  check_bounds(checks, valid, length);
  return {rows, length, cu_seqlens, valid};
}

}  // namespace polykern
