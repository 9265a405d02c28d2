// From a turn's dot products to its record, by forward substitution in float32. One warp does it,
// and each lane solves for one token's column.
#pragma once

#include "ops/kda/gpu/tensor_cores/records.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

/// A and P, of raw q and k. Only P's diagonal, and what lies below both diagonals, is used.
using TurnDots = Padded<float, kTurn, kTurn>[kReaders];

/// The turn has so many `tokens`, from `first` on. Lane i has token i's terms.
__device__ __forceinline__ void write_record(const Job& job, int head, int64_t first, int tokens,
                                             const TurnDots& dots, float4 (&by_row)[kTurn],
                                             const TokenTerms& own) {
  const int token = tile_lane();
  const float query_norm = norm_factor(job, own.query_squares);
  const float key_norm = norm_factor(job, own.key_squares);
  const float query = query_norm * float(job.scale), beta = activate_beta(job, own.raw_beta).value;
  by_row[token] = {-key_norm, query, beta * key_norm};
  sync_wave();

  // The first is T, times the norms of its row and its column.
  float solved[kTurn], column[kReaders][kTurn];
#pragma unroll
  for (int i = 0; i < kTurn; ++i) {
    float rows[kReaders][kTurn], sums[kReaders] = {};
#pragma unroll
    for (int m = 0; m < kTurn; ++m) {
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        if (m < i + reader && m % 4 == 0) load_pairs<4>(&dots[reader].rows[i][m], rows[reader] + m);
        if (m < i) sums[reader] += rows[reader][m] * solved[m];
      }
    }
    const float4 factors = by_row[i];
    column[kKeys][i] = factors.x * sums[kKeys];
    solved[i] = i == token ? key_norm : factors.z * column[kKeys][i];
    column[kQueries][i] = factors.y * (sums[kQueries] + rows[kQueries][i] * solved[i]);
  }
  sync_wave();
  if (token >= tokens) return;

  uint4* to = job.column(head, 0, first + token);
  const int64_t pitch = job.tokens();
#pragma unroll
  for (int piece = 0; piece < kColumnPieces / 2; ++piece, to += pitch) {
    float eight[8];
#pragma unroll
    for (int n = 0; n < 8; ++n)
      eight[n] = column[piece / 4][Interleaved<kTurn>::token(piece % 4 * 8 + n)];
    split_row(eight, to[0], to[kColumnPieces / 2 * pitch]);
  }
  const float reading = -key_norm * own.since_start, writing = key_norm * own.to_end;
  const float factors[kFactors] = {
      query * own.since_start, beta,      reading,    beta * writing, writing,
      beta * reading,          own.whole, query_norm, key_norm};
  float* factor = job.factor(head, 0, first + token);
#pragma unroll
  for (int which = 0; which < kFactors; ++which, factor += pitch) *factor = factors[which];
}

/// Calls `body(stretch, step, tokens, head)` for each of this warp's turns. A block has a warp for
/// each turn of a stretch.
template <class Body>
__device__ __forceinline__ void for_each_turn(const Job& job, int heads, const Body& body) {
  for_each_stretch(job, heads, [&](const Stretch& stretch, uint32_t, int head) {
    const int before = uniform_team() * kTurn;
    if (before < stretch.tokens)
      body(stretch, stretch.step + before, lesser(stretch.tokens - before, kTurn), head);
  });
}
constexpr int kRecordWarps = kStretch / kTurn, kRecordThreads = kRecordWarps * kTileLanes;

}  // namespace polykern::kda::sm90
