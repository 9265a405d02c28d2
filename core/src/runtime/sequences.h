// Where the sequences lie in a full, padded or packed batch of `rows` x `length` steps.
#pragma once

#include "runtime/faults.h"

namespace polykern {

/// Steps `begin` to `end` of a row.
struct Span {
  int64_t begin, end;
};

struct Sequences {
  Strided<1> offsets;
  Strided<2> valid;
  int64_t rows, length, count;

  POLYKERN_INLINE Sequences(int64_t rows, int64_t length, const TensorView& cu_seqlens,
                            const TensorView& valid)
      : offsets(cu_seqlens),
        valid(valid),
        rows(rows),
        length(length),
        count(cu_seqlens ? cu_seqlens.size(0) - 1 : rows) {}

  POLYKERN_INLINE bool packed() const { return static_cast<bool>(offsets); }
  POLYKERN_INLINE int64_t row_of(int64_t sequence) const { return packed() ? 0 : sequence; }
  /// The sequences of a row are numbered from `first_in(row)` up to `end_in(row)`.
  POLYKERN_INLINE int64_t first_in(int64_t row) const { return packed() ? 0 : row; }
  POLYKERN_INLINE int64_t end_in(int64_t row) const { return packed() ? count : row + 1; }

  /// Inside the row whatever the indices hold, since a GPU runs on with bad ones.
  POLYKERN_INLINE Span span(int64_t sequence) const {
    if (!packed() && !valid) return {0, length};
    const auto [begin, end] = given(sequence);
    const int64_t first = clamped<int64_t>(begin, 0, length);
    return {first, clamped(end, first, length)};
  }

  /// From the row's first sequence to its last.
  POLYKERN_INLINE Span used(int64_t row) const {
    return packed() ? Span{0, clamped<int64_t>(offsets.integer(count), 0, length)} : span(row);
  }

  /// Reports bad bounds as `Fault::valid`, and bad offsets as `of_offsets`.
  POLYKERN_INLINE void check(int64_t sequence, const Faults& faults,
                             Fault of_offsets = Fault::cu_seqlens) const {
    if (!packed() && !valid) return;
    const auto [begin, end] = given(sequence);
    const bool bad_begin = begin < 0 || begin > (packed() && sequence == 0 ? 0 : length);
    if (bad_begin || end < begin || end > length)
      faults.report(packed() ? of_offsets : Fault::valid, bad_begin ? begin : end);
  }

  /// The row's first sequence that ends after `step`, or `end_in(row)`.
  POLYKERN_INLINE int64_t first_after(int64_t row, int64_t step) const {
    if (!packed()) return row + (span(row).end <= step);
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (offsets.integer(middle + 1) > step) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

 private:
  POLYKERN_INLINE Span given(int64_t sequence) const {
    return {packed() ? offsets.integer(sequence) : valid.integer(sequence, 0),
            packed() ? offsets.integer(sequence + 1) : valid.integer(sequence, 1)};
  }
};

}  // namespace polykern
