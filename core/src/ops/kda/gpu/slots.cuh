// Numbers for the pieces that sequences are cut into, which need no table, and so no wait for the
// offsets of a packed batch.
#pragma once

#include <cmath>

#include "gpu/arch/vendor.cuh"
#include "ops/kda/kernels.h"

namespace polykern::kda {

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
    const int tokens = index < 0 ? 0 : clamped<int64_t>(steps.end - begin, 0, 1 << shift);
    return {low, in.sequences.row_of(low), steps, index, begin, tokens};
  }
};

/// One of the spans that a sequence is scanned in. Most sequences are one span.
struct Leg {
  int64_t sequence, row;
  Span steps;              // Of the whole sequence.
  int index, count;        // `count` is 0 if there is no such span.
  int64_t first_boundary;  // Span i starts at boundary `first_boundary + i`, for i > 0.
};

/// Cuts long sequences into spans, where heads are too few to fill the GPU. A boundary between two
/// spans is numbered by the window of the row that it falls in, since no window holds two.
struct Spans {
  /// Summaries cost more than a scan, so that fewer spans than this would not pay.
  static constexpr int kFewest = 6;

  int shift;
  uint32_t per_row;
  int64_t boundaries;

  Spans() = default;
  /// `sweeps` is the number of times that each token is scanned: heads times directions.
  Spans(const Sequences& sequences, int sweeps, int multiprocessors) {
    // Spans are composed one after another, so they get longer with the sequence too.
    const double tokens = static_cast<double>(sequences.rows) * sequences.length * sweeps;
    const double least = greater(tokens / multiprocessors, 6 * std::sqrt(sequences.length));
    for (shift = 8; std::ldexp(1.0, shift) < least;) ++shift;
    per_row = sequences.length >> shift < kFewest ? 0 : (sequences.length >> shift) + 1;
    boundaries = sequences.count ? sequences.rows * per_row : 0;
  }

  /// Each sequence's first span, and then the span that starts at each boundary.
  POLYKERN_INLINE int64_t legs(const Inputs& in) const { return in.sequences.count + boundaries; }

  __device__ __forceinline__ Leg find(const Inputs& in, uint32_t number) const {
    if (number < in.sequences.count) return leg_of(in, number);
    const uint32_t boundary = number - in.sequences.count, row = boundary / per_row;
    const int64_t sequence = in.sequences.first_after(row, int64_t{boundary % per_row} << shift);
    if (sequence >= in.sequences.end_in(row)) return {};
    Leg leg = leg_of(in, sequence);
    leg.index = boundary - leg.first_boundary;
    return leg.index > 0 && leg.index < leg.count ? leg : Leg{};
  }

  __device__ __forceinline__ Span steps_of(const Leg& leg) const {
    const int64_t begin = leg.steps.begin + (static_cast<int64_t>(leg.index) << shift);
    return {begin, leg.index + 1 < leg.count ? begin + (int64_t{1} << shift) : leg.steps.end};
  }

 private:
  __device__ __forceinline__ Leg leg_of(const Inputs& in, int64_t sequence) const {
    const Span steps = in.span(sequence);
    const int64_t row = in.sequences.row_of(sequence), length = steps.end - steps.begin;
    const int count = length >> shift < kFewest ? 1 : ((length - 1) >> shift) + 1;
    return {sequence, row, steps, 0, count, row * per_row + (steps.begin >> shift)};
  }
};

}  // namespace polykern::kda
