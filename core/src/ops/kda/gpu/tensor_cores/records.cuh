// From a chunk's dot products to its records, by forward substitution in float32. One team does it:
// each of 16 lanes solves for a column of T = (I + beta A)^-1, and 16 others multiply P by that.
#pragma once

#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

/// A and P, which are k[i] . k[j] and q[i] . k[j] with the decays from j to i.
enum Reader { kKeys, kQueries, kReaders };

struct alignas(16) ChunkDots {
  /// Of raw q and k. Only P's diagonal, and what lies below both diagonals, is used.
  float rows[kReaders][kChunk][kChunk + 4];
  float norms[kReaders][kChunk], betas[kChunk];
};

/// Of token `lane % 16`. The decays are those of a head's one gate.
struct TokenTerms {
  float query_squares, key_squares, raw_beta;
  float since_start = 1, to_end = 1, whole = 1;
};

__device__ __forceinline__ void split_row(const float (&row)[8], uint4& high, uint4& low) {
  uint32_t highs[4], lows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) split_pair(row[2 * i], row[2 * i + 1], highs[i], lows[i]);
  high = {highs[0], highs[1], highs[2], highs[3]}, low = {lows[0], lows[1], lows[2], lows[3]};
}

/// Leaves A T and P T in the place of A and P.
__device__ __forceinline__ void substitute(ChunkDots& dots) {
  const int j = tile_lane() % kChunk, reader = tile_lane() / kChunk;
  float solved[kChunk], column[kChunk];  // The first is T, times its row's norm.
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float row[kChunk], sum = 0;
#pragma unroll
    for (int m = 0; m < kChunk; ++m) {
      if (m <= i && m % 4 == 0) load_pairs<4>(&dots.rows[reader][i][m], row + m);
      if (m < i) sum += row[m] * solved[m];
    }
    const float norm = dots.norms[reader][i];
    solved[i] = team_shuffle(norm * (float(i == j) - dots.betas[i] * (norm * sum)), j);
    column[i] = norm * (reader == kQueries ? sum + row[i] * solved[i] : sum);
  }
  sync_wave();
#pragma unroll
  for (int i = 0; i < kChunk; ++i) dots.rows[reader][i][j] = column[i];
  sync_wave();
}

/// The chunk has so many `tokens`, from `first` on.
__device__ __forceinline__ void write_records(const Job& job, int head, int64_t first, int tokens,
                                              ChunkDots& dots, const TokenTerms& own) {
  const int token = tile_lane() % kChunk, half = tile_lane() / kChunk;
  const float query_norm = norm_factor(job, own.query_squares);
  const float key_norm = norm_factor(job, own.key_squares);
  const float query = query_norm * float(job.scale), beta = activate_beta(job, own.raw_beta).value;
  dots.norms[half][token] = half == kQueries ? query : key_norm;
  if (half == 0) dots.betas[token] = beta;
  sync_wave();
  substitute(dots);

  float recalled[8], scores[8], betas[8], row[8];
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    load_pairs<4>(&dots.rows[kKeys][token][half * 8 + i], recalled + i);
    load_pairs<4>(&dots.rows[kQueries][token][half * 8 + i], scores + i);
    load_pairs<4>(&dots.betas[half * 8 + i], betas + i);
  }
  sync_wave();
  if (token >= tokens) return;
  const float key = -key_norm * own.since_start, write = key_norm * own.to_end;
  uint4* record = job.record(head, first + token, kForward);
  const auto put = [&](int column, const float (&eight)[8]) {
    split_row(eight, record[column / 8 + half], record[(column + kTile) / 8 + half]);
  };
  if (half == 0)
    *reinterpret_cast<Factors*>(record) = {query * own.since_start, key, beta * write, own.whole};
#pragma unroll
  for (int i = 0; i < 8; ++i) row[i] = float(half * 8 + i == token) - recalled[i] * betas[i];
  put(kSolveColumn, row);
  if (job.backward) {
    record = job.record(head, first + token, kReverse);
    if (half == 0) {
      *reinterpret_cast<Factors*>(record) = {query * own.since_start, write, key * beta, own.whole};
      job.norms[job.entry(head, first + token)] = {query_norm, key_norm};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) row[i] = float(half * 8 + i == token) - beta * recalled[i];
    put(kSolveColumn, row);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] *= betas[i];
  }
  put(kScoresColumn, scores);
}

}  // namespace polykern::kda::tensor_cores
