// Numbers for the pieces that sequences are cut into, which need no table, and so no wait for the
// offsets of a packed batch.
#pragma once

#include "gpu/arch/vendor.cuh"
#include "ops/kda/kernels.h"

namespace polykern::kda::float32 {

struct Piece {
  int64_t sequence, row;
  Span steps;     // Of the whole sequence.
  int64_t index;  // Within it.
  int64_t begin;
  int tokens;  // 0 for a slot that is not in use.
};

/// Pieces of a fixed size, counted from each sequence's start. A packed batch leaves one spare slot
/// for each sequence, which covers their ragged ends.
struct Slots {
  int shift;
  uint32_t per_row;
  int64_t count;

  Slots() = default;
  Slots(const Sequences& sequences, int size)
      : shift(__builtin_ctz(size)),
        per_row(ceil_div(sequences.length, size)),
        count(sequences.packed() && sequences.count ? sequences.length / size + sequences.count
                                                    : sequences.count * per_row) {}

  __device__ __forceinline__ int64_t first(const Inputs& in, int64_t sequence) const {
    if (!in.sequences.packed()) return sequence * per_row;
    return (in.sequences.span(sequence).begin >> shift) + sequence;
  }

  __device__ __forceinline__ Piece find(const Inputs& in, uint32_t slot) const {
    if (slot >= count) return {};
    uint32_t low = 0;
    if (in.sequences.packed()) {
      for (uint32_t high = in.sequences.count; high - low > 1;) {
        const uint32_t middle = (low + high) / 2;
        if (first(in, middle) <= slot) {
          low = middle;
        } else {
          high = middle;
        }
      }
    } else {
      low = slot / per_row;
    }
    const Span steps = in.span(low);
    const int64_t index = slot - first(in, low), begin = steps.begin + index * (1 << shift);
    const int tokens =
        index < 0 || !in.is_chunked(low) ? 0 : clamped<int64_t>(steps.end - begin, 0, 1 << shift);
    return {low, in.sequences.row_of(low), steps, index, begin, tokens};
  }
};

}  // namespace polykern::kda::float32
