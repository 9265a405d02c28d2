// A job that takes 128 rows of queries through their keys, in the forward pass or for dq.
#pragma once

#include "ops/attention/gpu/query_jobs.cuh"
#include "ops/attention/sm90/mask_tiles.cuh"

namespace polykern::attention {

struct RowJob {
  Band band;
  int sequence, row, head, key_head;  ///< `head` counts as in `QueryJobs`.
  int query_origin, key_origin, diagonal;
  int first_row, rows;  ///< The second counts from the first to the sequence's end.
  Range keys;
  int steps;  ///< -1 if there is no such job.
  int partial;
  void* out;  ///< In the forward pass, at the sequence's first query and the job's first head.

  RowJob() = default;
  /// The keys come in tiles of `Keys`, from a multiple of `grain` after the first that is present.
  template <int Keys>
  __device__ __forceinline__ static RowJob of(const Inputs& in, const QueryJobs& jobs,
                                              const gpu::Divisor& per_query, int grain,
                                              uint32_t number) {
    RowJob job;
    const QueryJobs::Job drawn = jobs.job(number);
    const Place at = in.place(drawn.sequence);
    job.steps = -1;
    job.first_row = drawn.tile * kJobRows, job.rows = at.queries * per_query.value - job.first_row;
    if (drawn.tile < 0 || job.rows <= 0) return job;
    job.band = Band(in, at);
    job.sequence = at.sequence, job.row = at.row, job.head = drawn.head;
    job.key_head = drawn.head * per_query.value / uint32_t(in.group);
    job.query_origin = at.first_query, job.key_origin = at.first_key;
    job.diagonal = in.diagonal(at, 0), job.partial = drawn.partial;
    Range keys =
        job.band.keys_of(per_query.quotient(job.first_row),
                         per_query.quotient(job.first_row + lesser(job.rows, +kJobRows) - 1));
    if (grain > 1 && keys.begin < keys.end)
      keys.begin -= (keys.begin - job.band.present.begin) % grain;
    keys = drawn.share_of(keys, Keys);
    job.keys = keys.begin < keys.end ? keys : Range{};
    job.steps = ceil_div(job.keys.end - job.keys.begin, Keys);
    return job;
  }
};

/// Goes through the tiles of a job's keys that the mask does not hide.
template <int Keys, bool Plain>
class KeyWalk {
 public:
  __device__ __forceinline__ KeyWalk(const RowJob& job, const MaskTiles& masks)
      : mask_(Plain ? MaskRow{} : masks.row(job.row, job.first_row / kJobRows)),
        origin_(mask_.flags ? job.band.present.begin : job.keys.begin),
        tile_((job.keys.begin - origin_) / Keys - 1) {}

  /// Before the walk.
  __device__ __forceinline__ int count(int steps) const {
    return mask_.count({tile_ + 1, tile_ + 1 + steps});
  }
  /// Gives the next tile's first key.
  __device__ __forceinline__ int advance() {
    return origin_ + (tile_ = mask_.next(tile_ + 1)) * Keys;
  }
  __device__ __forceinline__ const char* mask(int head) const { return mask_.data(head, tile_); }

 private:
  const MaskRow mask_;
  const int origin_;
  int tile_;
};

}  // namespace polykern::attention
