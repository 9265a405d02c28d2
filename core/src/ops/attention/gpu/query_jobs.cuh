// The jobs of the kernels that take a tile of queries through their keys. Where queries are few
// beside the keys, a first kernel lists the jobs and splits the keys of the longer sequences
// (split-KV), and a last one joins the splits.
#pragma once

#include "ops/attention/gpu/partials.cuh"

namespace polykern::attention {

class QueryJobs {
 public:
  struct Job : Schedule::Job {
    int nth = 0, splits = 1;
    int64_t partial = -1;  ///< Its first row among the partials, if the keys are split.

    /// Its share of the keys that its queries see, in whole tiles.
    __device__ __forceinline__ Range share_of(Range keys, int tile_keys) const {
      if (splits == 1 || keys.begin >= keys.end) return keys;
      const int64_t tiles = ceil_div(keys.end - keys.begin, tile_keys);
      const auto start = [&](int split) {
        return keys.begin + int(tiles * split / splits) * tile_keys;
      };
      return {start(nth), lesser(start(nth + 1), keys.end)};
    }
  };

  struct Tiles {
    int rows;
    int64_t packing;  ///< The heads whose queries share a job's rows: 1, or a key head's group.
    int resident;     ///< The jobs that a multiprocessor runs at once.
  };

  /// Those of a sequence, which counts the earlier ones' for one head.
  struct Entry {
    int first_job, first_partial, tiles, splits;
  };

  /// Its keys are never split.
  QueryJobs(const Inputs& in, const Tiles& tiles);
  QueryJobs(const Forward& pass, const Tiles& tiles, Workspace& workspace);

  /// These come before and after the kernel. `drawn`, if given, becomes 0.
  void list(const Forward& pass, const Context& context, uint32_t* drawn = nullptr) const;
  void join(const Forward& pass, const Context& context) const;

  POLYKERN_INLINE uint32_t most() const { return schedule_.jobs() + most_partials; }
  __device__ __forceinline__ uint32_t count() const {
    return entries ? entries[sequences()].first_job * heads : schedule_.jobs();
  }

  template <bool MaySplit = true>
  __device__ __forceinline__ Job job(uint32_t number) const {
    return MaySplit && entries ? find(number, &Entry::first_job) : Job{schedule_.job(number)};
  }

  /// By its number among all jobs, or among the partial ones. Its tile is -1 if there is none.
  __device__ __forceinline__ Job find(uint32_t number, int Entry::* first) const {
    int low = 0;
    for (int high = sequences(), wanted = number / heads; low < high;) {
      const int middle = high - (high - low) / 2;
      entries[middle].*first <= wanted ? low = middle : high = middle - 1;
    }
    const Entry entry = entries[low];
    const uint32_t within = number - entry.*first * heads, each = entry.tiles * entry.splits;
    if (each == 0 || within / each >= heads) return {{0, -1, 0}};
    return {{low, entry.tiles - 1 - int(within % each / entry.splits), int(within / each)},
            int(within % entry.splits),
            entry.splits,
            entry.splits > 1 ? (int64_t{entry.first_partial} * heads + within) * tiles.rows : -1};
  }

  POLYKERN_INLINE int sequences() const { return schedule_.slots.sequences.count; }
  POLYKERN_INLINE int64_t slots() const { return schedule_.slots.count(); }

  Tiles tiles;
  uint32_t heads;
  int most_partials = 0;
  Entry* entries = nullptr;  ///< One for each sequence, and one for the end.
  Partials partials;

 private:
  Schedule schedule_;
};

}  // namespace polykern::attention
