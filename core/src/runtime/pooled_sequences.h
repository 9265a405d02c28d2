// Sequences that each have a recurrent state, which may be a row of a pool.
#pragma once

#include "runtime/sequences.h"

namespace polykern {

struct PooledSequences {
  Sequences sequences;
  Strided<1> state_indices = {};
  int64_t pool_size = 0;

  /// The sequence's row in the pool of states, or -1 if it is padding.
  POLYKERN_INLINE int64_t state_row(int64_t sequence) const {
    if (!state_indices) return sequence;
    const int64_t row = state_indices.integer(sequence);
    return row >= 0 && row < pool_size ? row : -1;
  }

  /// Empty for padding.
  POLYKERN_INLINE Span span(int64_t sequence) const {
    const Span steps = sequences.span(sequence);
    return {steps.begin, state_row(sequence) < 0 ? steps.begin : steps.end};
  }

  POLYKERN_INLINE bool may_have_padding() const {
    return sequences.packed() || sequences.valid || state_indices;
  }

  POLYKERN_INLINE bool is_padding(int64_t row, int64_t step) const {
    const int64_t sequence = sequences.first_after(row, step);
    if (sequence >= sequences.end_in(row)) return true;
    const Span steps = span(sequence);
    return step < steps.begin || step >= steps.end;
  }

  /// Reports bad bounds and indices. Of `sharers` threads, this is the one numbered `own`.
  POLYKERN_INLINE void check(int64_t sequence, const Faults& faults, int own, int sharers) const {
    sequences.check(sequence, faults);
    if (!state_indices) return;
    const int64_t row = state_indices.integer(sequence);
    if (row < -1 || row >= pool_size) return faults.report(Fault::state_index, row);
    for (int64_t other = own; row >= 0 && other < sequence; other += sharers) {
      if (state_indices.integer(other) == row) faults.report(Fault::shared_state, row);
    }
  }
};

}  // namespace polykern
