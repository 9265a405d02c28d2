// What the GPU's backward kernels share. A job takes a tile of keys, with some or all of the heads
// that read them, through the queries that see them, last first. It keeps dk and dv in registers
// and adds its part of dq to float32 accumulators. A kernel before it surveys the queries, and one
// after it rounds them.
#pragma once

#include "ops/attention/gpu/accumulators.cuh"
#include "ops/attention/gpu/query_facts.cuh"
#include "ops/attention/gpu/scoring.cuh"

namespace polykern::attention {

/// How the jobs' parts of dq are summed.
enum class QuerySums {
  added,
  stored_first,  ///< In a fixed order, the first part needs no zeros to add to.
  none,          ///< A kernel of its own finds dq.
};

struct GradientTiles {
  int queries, keys;
  int size, value_size;  ///< Of the heads that the kernel was built for.
  QuerySums sums = QuerySums::added;
};

/// A strip is 16 steps of one head.
struct Gradients : Backward {
  Scoring scoring;
  GradientTiles tiles;
  Slots query_slots;
  int parts;  ///< Into which each group of heads is cut, so that there are enough jobs.
  Schedule schedule;
  gpu::RowLayout q_rows, k_rows, v_rows, grad_out_rows, grad_k_rows, grad_v_rows;

  /// For each strip of queries.
  QueryFacts* facts;
  QuerySecrets* secrets;
  int* semaphores;  ///< How many tiles of keys have added, if `deterministic`.
  /// A row for each token, and the heads side by side.
  RowSums grad_q_acc;
  int query_tiles;  ///< Across a head.
  /// For each strip of keys and each part, if there are several.
  StoredAccumulator *grad_k_acc, *grad_v_acc;
  /// Each kernel draws its jobs from one of these, so that none waits for one that has not begun.
  static constexpr int kMostKernels = 3;
  uint32_t* drawn;

  /// Lays out the workspace and, unless that only counts, queues the survey and the gradients of
  /// the sinks and the mask.
  Gradients(const Backward& pass, const GradientTiles& tiles, const Context& context,
            Workspace& workspace);

  void finish(const Context& context) const;

  __device__ __forceinline__ int64_t token_at(int64_t row, int64_t step) const {
    return row * query_sequences.length + step;
  }

 private:
  void find_sink_gradients(const Context& context) const;
  void find_mask_gradients(const Context& context, Workspace& workspace) const;
};

struct KeyJob {
  int sequence, row, key_head, tile;
  Band band;
  Range keys, heads;
  int last_query;  ///< Where the last tile of queries that sees these keys begins.
  int steps;       ///< Each is a head and a tile of queries. -1 if there are no such keys.
  int query_origin, key_origin, diagonal;
  int64_t query_strip, key_strip;  ///< The sequence's first in head 0, and the job's first.

  KeyJob() = default;
  __device__ __forceinline__ KeyJob(const Gradients& pass, uint32_t number, int tile_queries)
      : steps(-1) {
    const Schedule::Job job = pass.schedule.job(number);
    const Slots& slots = pass.schedule.slots;
    const Place at = pass.place(job.sequence);
    const int64_t first = at.present.begin + job.tile * pass.tiles.keys;
    if (job.tile < 0 || first >= at.present.end) return;
    // With bad offsets the sequence may lack the tiles that this one would wait for.
    if (pass.deterministic && slots.owner(at.row, slots.first(at.sequence)) != at.sequence) return;

    sequence = at.sequence, row = at.row, key_head = job.head / pass.parts, tile = job.tile;
    band = Band(pass, at);
    keys = {int(first), int(lesser(first + pass.tiles.keys, at.present.end))};
    const int width = int(pass.group) / pass.parts;
    heads = {job.head * width, (job.head + 1) * width};
    const Range seeing = band.queries_of(keys.begin, keys.end - 1);
    last_query = (seeing.end - 1) & -tile_queries;
    steps = seeing.begin < seeing.end
                ? (last_query / tile_queries - seeing.begin / tile_queries + 1) * width
                : 0;
    query_origin = at.first_query, key_origin = at.first_key, diagonal = pass.diagonal(at, 0);
    query_strip = pass.query_slots.strip(0, pass.query_slots.first(sequence));
    key_strip = slots.strip(job.head, slots.first(sequence) + tile);
  }

  /// How many tiles of keys before this one the tile of queries from `query` on sees.
  __device__ __forceinline__ int turn(int query, int tile_keys) const {
    return tile - greater(query + band.low - band.present.begin, 0) / tile_keys;
  }
};

/// Goes through a job's steps.
struct Step {
  int query, head;

  __device__ __forceinline__ explicit Step(const KeyJob& job)
      : query(job.last_query), head(job.heads.begin) {}

  __device__ __forceinline__ void advance(const KeyJob& job, int tile_queries) {
    if (++head == job.heads.end) head = job.heads.begin, query -= tile_queries;
  }

  __device__ __forceinline__ int64_t strip(const Gradients& pass, const KeyJob& job) const {
    return pass.query_slots.strip(head, 0) + job.query_strip + query / gpu::kTile;
  }
};

/// Writes a team's part of dk, or of dv, from key `down` and channel `column` of the job on.
template <class T, int Count>
__device__ __forceinline__ void write_key_gradients(const Gradients& pass, const KeyJob& job,
                                                    bool of_values, int down, int column,
                                                    gpu::Accumulator (&acc)[Count],
                                                    const gpu::RowLayout& layout) {
  if (pass.parts > 1) {
    const int width = (of_values ? pass.tiles.value_size : pass.tiles.size) / gpu::kTile;
    StoredAccumulator* to = (of_values ? pass.grad_v_acc : pass.grad_k_acc) +
                            (job.key_strip + down / gpu::kTile) * width;
#pragma unroll
    for (int j = 0; j < Count; ++j) to[column / gpu::kTile + j].store(acc[j]);
    return;
  }
  const auto row_of = [&](int half) {
    const int key = job.keys.begin + down + gpu::tile_row(2 * half);
    const Strided<4>& tensor = of_values ? pass.grad_v : pass.grad_k;
    return key < job.keys.end ? tensor.at<T>(job.row, job.key_origin + key, job.key_head, 0)
                              : nullptr;
  };
  if (!of_values) gpu::scale_rows(acc, {pass.scoring.scale, pass.scoring.scale});
  gpu::write_rows<T>({row_of(0), row_of(1)}, column, layout, acc);
}

}  // namespace polykern::attention
