// What the GPU's backward kernels share. A job takes a tile of keys, with some or all of the heads
// that read them, through the queries that see them, last first. It keeps dk and dv in registers
// and adds its part of dq to float32 accumulators. A kernel before it surveys the queries, and one
// after it rounds them.
#pragma once

#include "ops/attention/gpu/scoring.cuh"

namespace polykern::attention {

/// Of 16 queries of one head. Those that are absent or see nothing have an lse of +inf.
struct alignas(16) QueryFacts {
  float exponent[gpu::kTile];  ///< lse as a power of two, or NaN if it is not ordinary.
  float pull[gpu::kTile];      ///< The weighted mean of the weights' gradients, less that of lse.
  float lse[gpu::kTile], lse_rest[gpu::kTile];
  uint64_t secret[gpu::kTile];  ///< For dropout.
};

/// A tile in float32, in the order in which a team can add to it fastest.
struct alignas(16) StoredAccumulator {
  float values[gpu::kTile * gpu::kTile];

  __device__ __forceinline__ static int place(int i) {
    constexpr int kWidth = gpu::kAtomicFloats;
    return (i / kWidth * gpu::kTileLanes + gpu::tile_lane()) * kWidth;
  }

  __device__ __forceinline__ gpu::Accumulator load() const {
    gpu::Accumulator acc;
#pragma unroll
    for (int i = 0; i < 8; i += gpu::kAtomicFloats)
      gpu::Pack<float, gpu::kAtomicFloats>::load(values + place(i)).unpack(acc.x + i);
    return acc;
  }

  __device__ __forceinline__ void store(const gpu::Accumulator& acc) {
#pragma unroll
    for (int i = 0; i < 8; i += gpu::kAtomicFloats)
      gpu::Pack<float, gpu::kAtomicFloats>::of(acc.x + i).store(values + place(i));
  }

  __device__ __forceinline__ void add(const gpu::Accumulator& acc) {
#pragma unroll
    for (int i = 0; i < 8; i += gpu::kAtomicFloats)
      gpu::add_atomically(values + place(i), acc.x + i);
  }
};

struct GradientTiles {
  int queries, keys;
  int size, value_size;  ///< Of the heads that the kernel was built for.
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
  StoredAccumulator* grad_q_acc;
  int* semaphores;  ///< How many tiles of keys have added, if `deterministic`.
  /// For each strip of keys and each part, if there are several.
  StoredAccumulator *grad_k_acc, *grad_v_acc;
  uint32_t* drawn;  ///< Jobs are drawn from this, so that none waits for one that has not begun.

  /// Lays out the workspace and, unless that only counts, queues the survey.
  Gradients(const Backward& pass, const GradientTiles& tiles, const Context& context,
            Workspace& workspace);

  void finish(const Context& context) const;
};

struct KeyJob {
  int sequence, row, key_head, tile;
  Band band;
  Range keys, heads;
  int last_query;  ///< Where the last tile of queries that sees these keys begins.
  int steps;       ///< Each is a head and a tile of queries. -1 if there are no such keys.
  int query_origin, key_origin;
  int64_t query_strip, key_strip;  ///< The sequence's first in head 0, and the job's first.

  KeyJob() = default;
  __device__ __forceinline__ KeyJob(const Gradients& pass, uint32_t number) : steps(-1) {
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
    const int shift = pass.query_slots.shift;
    last_query = (seeing.end - 1) >> shift << shift;
    steps = seeing.begin < seeing.end
                ? ((last_query >> shift) - (seeing.begin >> shift) + 1) * width
                : 0;
    query_origin = at.first_query, key_origin = at.first_key;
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

/// For a tile that holds keys down and queries across: this lane's facts from an array of 16.
__device__ __forceinline__ gpu::Accumulator across(const float* of_queries) {
  const float2 low = *reinterpret_cast<const float2*>(of_queries + gpu::tile_column(0));
  const float2 high = *reinterpret_cast<const float2*>(of_queries + gpu::tile_column(4));
  return {low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y};
}

/// Turns plain products into the exponents of two of their weights.
__device__ __forceinline__ void find_ordinary_exponents(gpu::Accumulator& products,
                                                        const QueryFacts& facts, float to_log2) {
  const gpu::Accumulator exponent = across(facts.exponent);
#pragma unroll
  for (int i = 0; i < 8; ++i) products.x[i] = fmaf(products.x[i], to_log2, -exponent.x[i]);
}

/// The same for scores of any size, which are first multiplied by `score_scale`.
__device__ __forceinline__ void find_exponents(gpu::Accumulator& scores, const QueryFacts& facts,
                                               float score_scale) {
  const gpu::Accumulator lse = across(facts.lse), rest = across(facts.lse_rest);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    scores.x[i] =
        ((gpu::rounded_product(scores.x[i], score_scale) - lse.x[i]) - rest.x[i]) * kLog2E;
}

/// Whether `Count` strips are `whole` and have ordinary exponents. The whole team must call this.
template <int Count>
__device__ __forceinline__ bool are_ordinary(const QueryFacts* facts, bool whole) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Count; i += 2)
    sum += facts[lesser(i + gpu::tile_lane() / gpu::kTile, Count - 1)]
               .exponent[gpu::tile_lane() % gpu::kTile];
  return !gpu::team_ballot(sum != sum || !whole);
}

/// Hides the pairs that the band does, in tiles whose first key is `key`.
template <int Count>
__device__ __forceinline__ void hide_queries(gpu::Accumulator (&exponents)[Count], const Band& band,
                                             int key, int query) {
  const auto seeing = [&](int own) {
    return own < band.present.end ? band.queries_of(own, own) : Range{};
  };
  hide(exponents, query, {seeing(key + gpu::tile_row(0)), seeing(key + gpu::tile_row(2))});
}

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
