// What every operator on packed or padded sequences asks of its arguments.
#pragma once

#include "declaration/declaration.h"
#include "runtime/checks.h"

namespace polykern {

/// The batch axis of `tokens`, which has `rank` axes with it. Packed tokens may leave it out.
Axis batch_axis(const Size& B, const TensorView& tokens, int rank, const TensorView& cu_seqlens);

/// Returns N, the number of sequences: one for each of the B rows, or as many as are packed.
Size declare_packing(Declaration& declare, const OptionalInput& cu_seqlens,
                     const TensorView& tokens, const Size& B);
void declare_padding(Declaration& declare, const OptionalInput& valid, const Size& B,
                     const Expression& packed);

void limit_head_size(Declaration& declare, const TensorView& heads, const Size& size, int64_t most);

/// They must start at 0, never fall, and stay within `length` of `what` they count.
void check_offsets(const Checks& checks, const TensorView& given, int64_t length, const char* what);

/// Checks the values of `cu_seqlens` and `valid`, for rows of `length` tokens.
void check_sequences(const Checks& checks, int64_t length, const TensorView& cu_seqlens,
                     const TensorView& valid);

/// They must name distinct rows of the pool, or be -1.
void check_state_indices(const Checks& checks, const TensorView& state_indices,
                         const TensorView& state);

}  // namespace polykern
