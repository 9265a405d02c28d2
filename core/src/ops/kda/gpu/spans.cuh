// How long sequences are cut into spans, which are scanned at the same time.
#pragma once

#include <cmath>

#include "gpu/arch/vendor.cuh"
#include "ops/kda/kernels.h"

namespace polykern::kda {

/// One of the spans that a sequence is scanned in. Most sequences are one span.
struct Leg {
  int64_t sequence, row;
  Span steps;              // Of the whole sequence.
  int index, count;        // `count` is 0 if there is no such span.
  int64_t first_boundary;  // Span i starts at boundary `first_boundary + i`, for i > 0.

  /// Side 0 is the span's start, and side 1 its end.
  __device__ __forceinline__ bool has_boundary(int side) const {
    return side ? index + 1 < count : index > 0;
  }
  __device__ __forceinline__ int64_t boundary(int side) const {
    return first_boundary + index + side;
  }
};

/// Cuts long sequences where heads are too few to fill the GPU. A boundary between two spans is
/// numbered by the window of the row that it falls in, since no window holds two.
struct Spans {
  int shift, fewest;
  uint32_t per_row;
  int64_t boundaries;

  Spans() = default;
  /// Each token is scanned `sweeps` times. Summaries cost more than a scan, so that fewer spans
  /// than `fewest` would not pay.
  Spans(const Sequences& sequences, int sweeps, int multiprocessors, int fewest) : fewest(fewest) {
    // Spans are composed one after another, so they get longer with the sequence too.
    const double tokens = static_cast<double>(sequences.rows) * sequences.length * sweeps;
    const double least = greater(tokens / multiprocessors, 6 * std::sqrt(sequences.length));
    for (shift = 8; std::ldexp(1.0, shift) < least;) ++shift;
    per_row = sequences.length >> shift < fewest ? 0 : (sequences.length >> shift) + 1;
    boundaries = sequences.count ? sequences.rows * per_row : 0;
  }

  __device__ __forceinline__ Leg first_of(const Inputs& in, int64_t sequence) const {
    if (!in.is_chunked(sequence)) return {};
    const Span steps = in.span(sequence);
    const int64_t row = in.sequences.row_of(sequence), length = steps.end - steps.begin;
    const int count = length >> shift < fewest ? 1 : ((length - 1) >> shift) + 1;
    return {sequence, row, steps, 0, count, row * per_row + (steps.begin >> shift)};
  }

  __device__ __forceinline__ Leg after(const Inputs& in, uint32_t boundary) const {
    const uint32_t row = boundary / per_row;
    const int64_t sequence = in.sequences.first_after(row, int64_t{boundary % per_row} << shift);
    if (sequence >= in.sequences.end_in(row)) return {};
    Leg leg = first_of(in, sequence);
    leg.index = boundary - leg.first_boundary;
    return leg.index > 0 && leg.index < leg.count ? leg : Leg{};
  }

  __device__ __forceinline__ Span steps_of(const Leg& leg) const {
    const int64_t begin = leg.steps.begin + (static_cast<int64_t>(leg.index) << shift);
    return {begin, leg.has_boundary(1) ? begin + (int64_t{1} << shift) : leg.steps.end};
  }
};

}  // namespace polykern::kda
