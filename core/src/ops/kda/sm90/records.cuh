// From a turn's dot products to its record, by one warp: forward substitution in float32 within
// each chunk, and split MMAs between the two.
#pragma once

#include "ops/kda/gpu/tensor_cores/records.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

/// A and P, of raw q and k. Only P's diagonal, and what lies below both diagonals, is used.
using TurnDots = Padded<float, kTurn, kTurn>[kReaders];

/// Each lane solves for its token's column within its own chunk. It leaves that of X and Z in the
/// place of its token's row, and that of T, times the norms, to the right of the first chunk's
/// keys. `by_row` has -n, the query's factor, beta n and beta, where n normalises the key.
__device__ __forceinline__ void solve_chunks(TurnDots& dots, const float4 (&by_row)[kTurn],
                                             float key_norm) {
  const int own = tile_lane() % kChunk, top = tile_lane() - own;
  float solved[kChunk], column[kReaders][kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float rows[kReaders][kChunk], sums[kReaders] = {};
#pragma unroll
    for (int n = 0; n < kChunk * kReaders; ++n) {
      const int m = n / kReaders, reader = n % kReaders;
      if (m < i + reader && m % 4 == 0)
        load_pairs<4>(dots[reader].at(top + i, top + m), rows[reader] + m);
      if (m < i) sums[reader] += rows[reader][m] * solved[m];
    }
    const float4 factors = by_row[top + i];
    column[kKeys][i] = factors.x * sums[kKeys];
    solved[i] = i == own ? key_norm : factors.z * column[kKeys][i];
    column[kQueries][i] = factors.y * (sums[kQueries] + rows[kQueries][i] * solved[i]);
  }
  sync_wave();
#pragma unroll
  for (int i = 0; i < kChunk; i += 4) {
    store_pairs<4>(dots[kKeys].at(tile_lane(), top + i), column[kKeys] + i);
    store_pairs<4>(dots[kQueries].at(tile_lane(), top + i), column[kQueries] + i);
    if (top == 0) store_pairs<4>(dots[kKeys].at(own, kChunk + i), solved + i);
  }
  sync_wave();
}

/// Carries the first chunk's columns on through the second, on tensor cores. What they leave in
/// each of its tokens spreads as that token's own column does.
__device__ __forceinline__ void join_chunks(TurnDots& dots, const float4 (&by_row)[kTurn]) {
  const auto add_dots = [](Accumulator& acc, const SplitTile& left, const Accumulator& rows) {
    const SplitTile right = SplitTile::of(rows);
    multiply_add(acc, left, {flipped(right.high), flipped(right.low)});
  };
  const auto solved = SplitTile::of(Accumulator::load<Read::plain>(dots[kKeys], 0, kChunk));
  Accumulator later[kReaders] = {}, left;
#pragma unroll
  for (int reader = 0; reader < kReaders; ++reader)
    add_dots(later[reader], solved, Accumulator::load<Read::plain>(dots[reader], kChunk, 0));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 factors = by_row[kChunk + tile_column(i)];
    later[kKeys].x[i] *= factors.x, later[kQueries].x[i] *= factors.y;
    // Earlier tokens multiply this by zero, and must not see it overflow.
    left.x[i] = fminf(fmaxf(later[kKeys].x[i] * factors.w, -1e38f), 1e38f);
  }
  const SplitTile sources = SplitTile::of(left);
#pragma unroll
  for (int reader = 0; reader < kReaders; ++reader)
    add_dots(later[reader], sources,
             Accumulator::load<Read::transposed>(dots[reader], kChunk, kChunk));
  sync_wave();
#pragma unroll
  for (int reader = 0; reader < kReaders; ++reader)
    later[reader].store(dots[reader], 0, kChunk), Accumulator{}.store(dots[reader], kChunk, 0);
  sync_wave();
}

/// The turn has so many `tokens`, from `first` on. Lane i has token i's terms.
__device__ __forceinline__ void write_record(const Job& job, int head, int64_t first, int tokens,
                                             TurnDots& dots, float4 (&by_row)[kTurn],
                                             const TokenTerms& own) {
  const int token = tile_lane();
  const float query_norm = norm_factor(job, own.query_squares);
  const float key_norm = norm_factor(job, own.key_squares);
  const float query = query_norm * float(job.scale), beta = activate_beta(job, own.raw_beta).value;
  by_row[token] = {-key_norm, query, beta * key_norm, beta};
  sync_wave();
  solve_chunks(dots, by_row, key_norm);
  join_chunks(dots, by_row);
  if (token >= tokens) return;

  uint4* to = job.column(head, 0, first + token);
  const int64_t pitch = job.tokens();
#pragma unroll 1
  for (int reader = 0; reader < kReaders; ++reader) {
    float column[kTurn];
#pragma unroll
    for (int i = 0; i < kTurn; i += 4) load_pairs<4>(dots[reader].at(token, i), column + i);
#pragma unroll
    for (int top = 0; top < kTurn; top += 8, to += pitch) {
      float eight[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) eight[n] = column[Interleaved<kTurn>::token(top + n)];
      split_row(eight, to[0], to[kColumnPieces / 2 * pitch]);
    }
  }
  const float reading = -key_norm * own.since_start, writing = key_norm * own.to_end;
  const float factors[kFactors] = {
      query * own.since_start, beta,      reading,    beta * writing, writing,
      beta * reading,          own.whole, query_norm, key_norm};
  float* factor = job.factor(head, 0, first + token);
#pragma unroll
  for (int which = 0; which < kFactors; ++which, factor += pitch) *factor = factors[which];
}

/// One turn of one of the order's heads.
struct Turn {
  int64_t sequence, row, step;
  int head, tokens = 0;

  /// This warp's first that has tokens, from `round` on. Leaves `round` at the one after it.
  __device__ __forceinline__ Turn(const Job& job, uint32_t& round) {
    const uint32_t items = job.schedule.count(Schedule::kStretches) * job.order.heads;
    const int before = uniform_team() % kStretchTurns * kTurn;
#pragma unroll 1
    while (tokens == 0) {
      uint32_t item = job.order.item(round++);
      if (item >= items) return;
      head = split_off(item, job.order.heads);
      const Stretch stretch = job.schedule.stretch(job, job.order.stretch(job, item));
      sequence = stretch.sequence, row = job.sequences.row_of(sequence);
      step = stretch.step + before, tokens = clamped<int>(stretch.tokens - before, 0, kTurn);
    }
  }
};

}  // namespace polykern::kda::sm90
