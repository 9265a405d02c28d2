// How the GPU kernels cut a batch into tiles, and in which order they take them.
#pragma once

#include "gpu/divisor.cuh"
#include "ops/attention/kernels.h"

namespace polykern::attention {

/// It may end before it begins.
struct Range {
  int begin, end;
};

/// Which queries of a sequence see which keys, before any mask.
struct Band {
  int queries;
  Range present;
  int low, high;  ///< Query i sees the present keys from i + low up to i + high.

  Band() = default;
  __device__ __forceinline__ Band(const Inputs& in, const Place& at)
      : queries(at.queries),
        present{int(at.present.begin), int(at.present.end)},
        low(greater(in.diagonal(at, 0) - in.left, -at.queries)),
        high(lesser(in.diagonal(at, 0) + in.right + 1, at.keys)) {}

  /// Those that any of the queries sees. With the two swapped, those that all of them see.
  __device__ __forceinline__ Range keys_of(int first_query, int last_query) const {
    return {greater(present.begin, first_query + low), lesser(present.end, last_query + high)};
  }

  /// Likewise, for keys that are present.
  __device__ __forceinline__ Range queries_of(int first_key, int last_key) const {
    return {greater(0, first_key - high + 1), lesser(queries, last_key - low + 1)};
  }

  __device__ __forceinline__ bool sees_all(Range some_queries, Range keys) const {
    const Range seen = keys_of(some_queries.end - 1, some_queries.begin);
    return seen.begin <= keys.begin && keys.end <= seen.end;
  }
};

/// Numbers the tiles of a batch without knowing its lengths. A packed sequence gets the slots that
/// its offset suggests and one more, so some slots are empty.
struct Slots {
  Sequences sequences;
  int shift;   ///< A tile has 2^shift rows.
  int weight;  ///< The GQA rows that a step has.
  int64_t per_row;

  Slots(const Sequences& sequences, int tile, int64_t weight = 1)
      : sequences(sequences),
        shift(__builtin_ctz(tile)),
        weight(weight),
        per_row(sequences.packed() ? sequences.length * weight / tile + sequences.count
                                   : ceil_div(sequences.length * weight, tile)) {
    if (sequences.count == 0) per_row = 0;
  }

  POLYKERN_INLINE int64_t count() const { return sequences.rows * per_row; }

  /// Numbers the strips of 16 rows, head by head, and gives the first of a slot's.
  POLYKERN_INLINE int64_t strip(int64_t head, int64_t slot) const {
    return (head * count() + slot) << (shift - 4);
  }

  __device__ __forceinline__ int64_t first(int64_t sequence) const {
    if (!sequences.packed()) return sequence * per_row;
    return (sequences.span(sequence).begin * weight >> shift) + sequence;
  }

  /// The sequence that a row's slot belongs to.
  __device__ __forceinline__ int64_t owner(int64_t row, int64_t slot) const {
    if (!sequences.packed()) return row;
    int low = 0;
    for (int high = sequences.count - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      first(middle) <= slot ? low = middle : high = middle - 1;
    }
    return low;
  }

  /// The slot's place among its sequence's. With bad offsets it may be negative.
  __device__ __forceinline__ int64_t tile_in(int64_t sequence, int64_t slot) const {
    return sequences.packed() ? slot - first(sequence) : slot;
  }
};

/// Numbers every tile of every head. The heads of all rows are taken in sections whose inputs fit
/// the L2 cache, and a section goes slot by slot, so that its longest jobs can come first.
class Schedule {
 public:
  struct Job {
    int64_t sequence, tile;
    int head;
  };

  /// `section` is how many heads suit a section. The last has at least `last_jobs` jobs, so that
  /// short ones are left to fill in beside its long ones.
  Schedule(const Slots& slots, int64_t heads, int64_t section, int64_t last_jobs,
           bool last_slot_first);

  POLYKERN_INLINE uint32_t jobs() const { return jobs_; }

  __device__ __forceinline__ Job job(uint32_t number) const {
    const uint32_t first = lesser(section_jobs_.quotient(number) * section_, last_section_);
    const uint32_t within = number - first * uint32_t(slots.per_row);
    const uint32_t width = first < last_section_ ? section_ : all_heads_ - first,
                   nth = within / width;
    uint32_t row = first + within % width;
    const int head = heads_.split_off(row);
    const int64_t slot = last_slot_first_ ? slots.per_row - 1 - nth : nth;
    const int64_t sequence = slots.owner(row, slot);
    return {sequence, slots.tile_in(sequence, slot), head};
  }

  Slots slots;

 private:
  uint32_t jobs_, all_heads_, section_, last_section_;
  gpu::Divisor heads_, section_jobs_;
  bool last_slot_first_;
};

/// How many heads fit the cache, if each has `step_bytes` for each step of an average sequence.
int64_t heads_in_cache(const Sequences& sequences, int64_t step_bytes);

}  // namespace polykern::attention
