// How the backward pass's last stage holds a stretch of q, k, g or their gradients. A team has 16
// channels, and each lane two neighbouring ones for 16 of the tokens.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

/// [token, channel]
using ChannelPair = float[kChunk][2];

/// A lane's tokens are one whole chunk, or its four columns of each chunk's tile.
enum class Holding { chunk, tiles };

/// Sums each term over the eight lanes that hold a tile's column. The lane of row r is left with
/// the r-th eighth of the sums, at the front.
template <int Count>
__device__ __forceinline__ void sum_over_rows(float (&terms)[Count]) {
#pragma unroll
  for (int half = Count / 2, bit = 16; bit >= 4; half /= 2, bit /= 2) {
    const bool upper = tile_lane() & bit;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? terms[i + half] : terms[i];
      terms[i] = kept + shuffle_xor(upper ? terms[i] : terms[i + half], bit);
    }
  }
}

template <int Keys, Holding How>
struct ChannelPairs {
  static constexpr int kTeams = Keys / kTile;

  /// Each team's sums over its channels, by `place`.
  using TeamSums = float[kTeams][kReaders * kStretch];

  __device__ __forceinline__ static int channel() { return tile_team() * kTile + 2 * tile_row(0); }
  __device__ __forceinline__ static int first_token(int lane = tile_lane()) {
    return lane % 4 * (How == Holding::chunk ? kChunk : 2);
  }
  __device__ __forceinline__ static int after_first(int t) {
    return How == Holding::chunk ? t : t / 4 * kChunk + t % 2 + t / 2 % 2 * 8;
  }
  __device__ __forceinline__ static int place(int which, int token) {
    const int lane = How == Holding::chunk ? token / kChunk : token / 2 % 4;
    const int t =
        How == Holding::chunk ? token % kChunk : token / kChunk * 4 + token % 2 + token / 8 % 2 * 2;
    return (lane * 2 + which) * kChunk + t;
  }

  /// This lane's part of one of a stretch's tensors.
  template <class Word>
  class Words {
   public:
    __device__ __forceinline__ Words(const Job& job, const Strided<4>& tensor, const Item& item,
                                     int head)
        : first_(static_cast<Word*>(tensor.data) +
                 (tensor.offset(item.row, item.step + first_token(), head, channel()) >> 1)),
          pitch_(pitch_of(tensor, sizeof(Word) / 2)),
          left_(channel() < job.key_size ? item.tokens - first_token() : 0) {}

    /// Zeros stand outside the tensor.
    __device__ __forceinline__ void load(Word (&to)[kChunk]) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t)
        to[t] = after_first(t) < left_ ? *moved(first_, after_first(t), pitch_) : Word{};
    }
    /// One of each word's halves, if it has two.
    template <class Parked>
    __device__ __forceinline__ void park(Parked& to, int first, int half = 0) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        const Word* from = moved(first_, after_first(t), pitch_);
        to.fetch(first + t, reinterpret_cast<const uint32_t*>(from) + half, after_first(t) < left_);
      }
    }
    __device__ __forceinline__ void store(const Word (&from)[kChunk]) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        if (after_first(t) < left_) *moved(first_, after_first(t), pitch_) = from[t];
      }
    }

   private:
    Word* const first_;
    const int pitch_, left_;
  };

  /// Raw k and q, as they are stored.
  using RawTokens = uint32_t[kReaders][kChunk];

  __device__ __forceinline__ static void load(const Job& job, const Item& item, RawTokens& to) {
    Words<uint32_t>(job, job.k, item, item.head / job.group).load(to[kKeys]);
    Words<uint32_t>(job, job.q, item, item.head / job.group).load(to[kQueries]);
  }
  __device__ __forceinline__ static void unpack(const Job& job, const RawTokens& from,
                                                ChannelPair (&to)[kReaders]) {
    unpack_pairs(job.is_bfloat16(), from[kKeys], &to[kKeys][0][0]);
    unpack_pairs(job.is_bfloat16(), from[kQueries], &to[kQueries][0][0]);
  }

  __device__ __forceinline__ static void store(const Job& job, const Strided<4>& tensor,
                                               const Item& item, int head,
                                               const ChannelPair& from) {
    uint32_t words[kChunk];
    pack_pairs(tensor.dtype == DType::bfloat16, &from[0][0], words);
    Words<uint32_t>(job, tensor, item, head).store(words);
  }

  /// Sums two numbers for each of a lane's tokens over the team's channels.
  __device__ __forceinline__ static void sum_over_channels(float (&terms)[2 * kChunk],
                                                           TeamSums& to) {
    sum_over_rows(terms);
    store_pairs<4>(&to[tile_team()][tile_lane() % 4 * 2 * kChunk + tile_row(0) * 4], terms);
  }

  __device__ __forceinline__ static float total(const TeamSums& sums, int place) {
    float sum = 0;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) sum += sums[team][place];
    return sum;
  }

  /// The gradients of k and q that are given treat the L2 norms as constants, so their parts along
  /// k and q come off. The whole block calls this.
  __device__ __forceinline__ static void pass_norms(const Job& job, const RawTokens& tokens,
                                                    ChannelPair (&grads)[kReaders],
                                                    const StretchScales& scales, TeamSums& sums) {
    if (job.l2norm) {
      ChannelPair raw[kReaders];
      unpack(job, tokens, raw);
      float along[kReaders * kChunk];
#pragma unroll
      for (int n = 0; n < kReaders * kChunk; ++n) {
        const float *x = raw[n / kChunk][n % kChunk], *grad = grads[n / kChunk][n % kChunk];
        along[n] = x[0] * grad[0] + x[1] * grad[1];
      }
      sum_over_channels(along, sums);
      __syncthreads();
      if (threadIdx.x < kReaders * kStretch) {
        const int which = threadIdx.x / kStretch, token = threadIdx.x % kStretch;
        const int own = place(which, token);
        sums[0][own] = total(sums, own) * scales.squared_norms[which][token];
      }
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kReaders * kChunk; ++n) {
        if (n % 4 == 0) load_pairs<4>(&sums[0][tile_lane() % 4 * 2 * kChunk + n], along + n);
#pragma unroll
        for (int c = 0; c < 2; ++c)
          grads[n / kChunk][n % kChunk][c] -= along[n] * raw[n / kChunk][n % kChunk][c];
      }
    }
  }
};

}  // namespace polykern::kda::tensor_cores
