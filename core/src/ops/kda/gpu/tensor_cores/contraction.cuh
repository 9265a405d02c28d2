// The backward pass's sums over values, for one stretch of one value head. With S the state before
// the stretch and G its gradient after it, they are the GEMMs
//
//   dQ = S dO^T    dK = S U^T    dW = G E^T    dP = dO E^T    dA = U E^T    through = diag(S G^T)
//
// Each team takes 16 key channels of the first three, and one chunk's rows of one of the next
// two. A lane's two rows of a tile are neighbouring channels. streamed_contraction.cuh brings the
// operands in.
#pragma once

#include "gpu/tile/panel_products.cuh"
#include "ops/kda/gpu/tensor_cores/grams.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {

/// The pairs of a reading chunk and a writing one that is not later are numbered by rows.
constexpr int kPairs = kStretchChunks * (kStretchChunks + 1) / 2;
POLYKERN_INLINE constexpr int pair_of(int reader, int writer) {
  return reader * (reader + 1) / 2 + writer;
}

using Tiles = Accumulator[kStretchChunks];

/// Adds a lane's terms of diag(S G^T) for its two rows. They go by FMAs, since an mma.sync would
/// queue behind wgmmas. Those of the low parts are small enough for bfloat16.
__device__ __forceinline__ void add_through(float (&sums)[2], const SplitTile& state,
                                            const SplitTile& grad) {
  const Accumulator a = state.high.as_accumulator(), b = grad.high.as_accumulator();
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 2 % 2] += a.x[i] * b.x[i];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    uint32_t small = 0;
#pragma unroll
    for (int i = row; i < 4; i += 2) {
      small = multiply_add_pairs<BFloat16>(state.low.words[i], grad.high.words[i], small);
      small = multiply_add_pairs<BFloat16>(state.high.words[i], grad.low.words[i], small);
    }
    float two[2];
    unpack_pair<BFloat16>(small, two);
    sums[row] += two[0] + two[1];
  }
}

/// One stretch of one value head.
struct Item : Stretch {
  int64_t row, token;
  int head;

  __device__ __forceinline__ Item(const Job& job, const Stretch& stretch, int head)
      : Stretch(stretch),
        row(job.sequences.row_of(sequence)),
        token(job.token_at(row, step)),
        head(head) {}

  /// Null at the sequence's ends, where the caller's states serve.
  __device__ __forceinline__ Checkpoint* checkpoint(const Job& job, int direction) const {
    if (direction == kForward ? first : last) return nullptr;
    return job.checkpoint(head, token + direction * kStretch, direction);
  }
};

/// For each token of a stretch.
struct alignas(16) StretchScales {
  /// What turns the sums into the gradients of raw k and q, apart from the decays and the norms'
  /// own. A write's is the negative of its key's.
  float by_reader[kReaders][kStretch];
  float betas[kStretch], beta_slopes[kStretch];
  float squared_norms[kReaders][kStretch];

  /// `norms` are the token's factors that normalise q and k. Past the end, all are zeros.
  __device__ __forceinline__ void set(const Inputs& in, int token, float2 norms,
                                      Math::Sigmoid beta) {
    by_reader[kKeys][token] = -beta.value * norms.y;
    by_reader[kQueries][token] = norms.x * float(in.scale);
    betas[token] = beta.value, beta_slopes[token] = beta.slope;
    squared_norms[kQueries][token] = norms.x * norms.x;
    squared_norms[kKeys][token] = norms.y * norms.y;
  }

  /// To tiles with a column for each token of a chunk.
  __device__ __forceinline__ void apply(int chunk, Accumulator& keys, Accumulator& queries,
                                        Accumulator& writes) const {
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      float by_key[2], by_query[2];
      load_pairs<2>(&by_reader[kKeys][chunk * kChunk + tile_column(first)], by_key);
      load_pairs<2>(&by_reader[kQueries][chunk * kChunk + tile_column(first)], by_query);
#pragma unroll
      for (int i = first; i < first + 4; ++i)
        keys.x[i] *= by_key[i % 2], queries.x[i] *= by_query[i % 2], writes.x[i] *= -by_key[i % 2];
    }
  }
};

template <int Keys>
class Contraction {
  using Products = PanelProducts;

 public:
  static constexpr int kTeams = Keys / kTile, kThreads = kTeams * kTileLanes;
  /// Of dA and dP, how many a team has rows of.
  static constexpr int kOwnDots = kTeams == kStretchChunks ? kReaders : 1;

  /// With a row for each channel and a column for each token.
  Tiles reads[kReaders] = {}, writes = {};
  /// With a row for each token of the team's chunk, and a column for each of the stretch.
  Tiles dots[kOwnDots] = {};
  /// This lane's terms for its two channels.
  float through[2] = {};

  __device__ __forceinline__ Contraction(const Job& job, const Item& item)
      : job_(job), item_(item) {}

  __device__ __forceinline__ static int own_chunk() { return tile_team() % kStretchChunks; }
  __device__ __forceinline__ static Reader own_reader(int i) {
    return Reader(kOwnDots > 1 ? i : tile_team() / kStretchChunks % kReaders);
  }

  /// Calls `body(its place in dots, the writing chunk)` for the tiles that this team answers for.
  template <class Body>
  __device__ __forceinline__ static void for_each_dots(const Body& body) {
    if (kTeams > kReaders * kStretchChunks && tile_team() >= kReaders * kStretchChunks) return;
#pragma unroll
    for (int n = 0; n < kOwnDots * kStretchChunks; ++n) {
      if (n % kStretchChunks <= own_chunk()) body(n / kStretchChunks, n % kStretchChunks);
    }
  }

  /// One thread calls this for each of the 64 tokens, before `run`.
  __device__ __forceinline__ void set_scales(int token, StretchScales& to) const {
    if (token >= item_.tokens) return to.set(job_, token, {}, {});
    const int64_t place = job_.beta.offset(item_.row, item_.step + token, item_.head);
    to.set(job_, token, job_.norms[job_.entry(item_.head, item_.token + token)],
           activate_beta(job_, load_any(job_.beta, place)));
  }

 protected:
  /// As the left side of a product, with a row for each channel.
  __device__ __forceinline__ static KeptTile transposed(const Checkpoint& from) {
    const int lane = tile_lane() % 4 * 4 + tile_row(0) % 4, half = tile_row(0) / 4;
    const uint2* own = reinterpret_cast<const uint2*>(from.highs + lane);
    const uint2 left = own[half], right = own[half + kTileLanes];
    return {{{left.x, left.y, right.x, right.y}},
            pick_bytes(from.nibbles[lane], from.nibbles[lane + 16], 0x6240 + half * 0x1111)};
  }
  __device__ __forceinline__ void finish_products() {
    Products::wait();
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll
    for (Tiles& own : dots) Products::pin(own);
  }

  __device__ __forceinline__ void scale(const StretchScales& scales) {
    float by_row[kOwnDots][2];
#pragma unroll
    for (int n = 0; n < 2 * kOwnDots; ++n)
      by_row[n / 2][n % 2] =
          scales.by_reader[own_reader(n / 2)][own_chunk() * kChunk + tile_row(n % 2 * 2)];
    Accumulator diagonal = {};
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      // Read before the choice, which would otherwise become an index into local memory.
      const Accumulator own = dots[0][chunk];
      if (chunk == own_chunk()) diagonal = own;
      scales.apply(chunk, reads[kKeys][chunk], reads[kQueries][chunk], writes[chunk]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float by_write = -scales.by_reader[kKeys][chunk * kChunk + tile_column(i)];
#pragma unroll
        for (int n = 0; n < kOwnDots; ++n)
          dots[n][chunk].x[i] = dots[n][chunk].x[i] * by_write * by_row[n][i / 2 % 2];
      }
    }
    // Beta's gradient is the diagonal of dA.
    if (tile_team() >= kStretchChunks) return;
    const Strided<4>& to = job_.grads.beta;
    const int64_t corner = to.offset(item_.row, item_.step, item_.head, 0);
    for_diagonal(diagonal, [&](int row, float sum) {
      const int token = own_chunk() * kChunk + row;
      if (token < item_.tokens)
        store_any(to, corner + token * to.strides[1], sum * scales.beta_slopes[token]);
    });
  }

  const Job& job_;
  const Item item_;
};

}  // namespace polykern::kda::tensor_cores
