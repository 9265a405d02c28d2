// A strip of 16 channels times a few tokens, at memory speed. The weights go straight into
// registers as the left operand of the MMAs, and a block's teams interleave along K.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "gpu/tile/tile.cuh"
#include "gpu/wave.cuh"
#include "ops/linear/gpu/dequantize.cuh"

namespace polykern::linear {

using namespace gpu;

/// Of a block, and of all those that a multiprocessor has registers for.
constexpr int kMostTeams = 16;
/// Four lanes read a chunk of a channel, and an iteration is a few chunks.
constexpr int kChunkBytes = 64, kChunks = 4, kIterationBytes = kChunks * kChunkBytes;

/// What all strips share. Rows of weights and tokens are whole pieces of 16 bytes.
struct StripShape {
  uint32_t bytes, size_k;  ///< Of a channel.
  uint32_t scales;
  int group_shift;  ///< From a subgroup's number to its group's.
  int64_t scale_stride;

  bool has_small_groups(int bits) const {
    return scales > 1 && (int64_t{kSubgroup} << group_shift) < kChunkBytes * 8 / bits;
  }

  /// As many teams as let all blocks run at once.
  Grid grid(int64_t strips, int tokens) const {
    const int teams = greater<int>(lesser(ceil_div(bytes, kIterationBytes),
                                          kMostTeams / ceil_div(strips, multiprocessor_count())),
                                   1);
    return {strips, dim3(teams * kTileLanes), teams * tokens * sizeof(float[kTile])};
  }
};

/// Weights of as many `Bits` as X has are of that type. `SmallGroups` if a chunk has several
/// scales.
template <class X, int Bits, int Tokens, bool SmallGroups>
class Strip {
  static constexpr bool kQuantized = Bits < 8 * sizeof(X);
  static constexpr int kChunkK = kChunkBytes * 8 / Bits, kChunkSubgroups = kChunkK / kSubgroup;
  /// Neighbours along K that a lane multiplies.
  static constexpr int kLaneK = SmallGroups ? 32 / Bits : kChunkK / 4;
  static constexpr int kScales = SmallGroups ? kChunks * kChunkSubgroups / 4 : kChunks;

 public:
  using Acc = std::conditional_t<sizeof(X) == 1, int32_t, float>;

  struct Channel {
    const void* weights;
    const float* scales;
  };

  /// Both functions take a number within the strip, and repeat the last if there are fewer.
  template <class ChannelAt, class TokenAt>
  __device__ __forceinline__ Strip(const StripShape& shape, const ChannelAt& channel_at,
                                   const TokenAt& token_at)
      : shape_(shape) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Channel channel = channel_at(tile_row(2 * half));
      weight_[half] = static_cast<const uint8_t*>(channel.weights) + own_byte();
      scale_[half] = channel.scales;
    }
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) x_[j] = token_at(8 * j + tile_lane() / 4) + lane_k();
  }

  /// The whole block calls this, and may then read `result`.
  __device__ __forceinline__ void run() {
    const uint32_t teams = blockDim.x / kTileLanes, bytes = shape_.bytes;
#pragma unroll 1
    for (; iteration_ < bytes / kIterationBytes; advance(teams)) iterate<true>();
    if (iteration_ * kIterationBytes < bytes) iterate<false>();
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i)
      of_teams()[tile_team()][i / 4 * 8 + tile_column(i % 4)][tile_row(i % 4)] = acc_[i / 4][i % 4];
    __syncthreads();
  }

  /// Adds the teams' parts to `sum`, in order.
  __device__ __forceinline__ static Acc result(int token, int channel, Acc sum = 0) {
#pragma unroll 4
    for (uint32_t team = 0; team < blockDim.x / kTileLanes; ++team)
      sum += of_teams()[team][token][channel];
    return sum;
  }

 private:
  __device__ __forceinline__ static auto* of_teams() {
    return dynamic_shared<Acc[Tokens][kTile]>();
  }

  __device__ __forceinline__ uint32_t own_byte() const {
    return iteration_ * kIterationBytes + quad_ * 16;
  }
  __device__ __forceinline__ uint32_t lane_k() const {
    return iteration_ * kChunks * kChunkK + quad_ * kLaneK;
  }

  __device__ __forceinline__ void advance(uint32_t iterations) {
    iteration_ += iterations;
    weight_[0] += iterations * kIterationBytes, weight_[1] += iterations * kIterationBytes;
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) x_[j] += iterations * kChunks * kChunkK;
  }

  /// Unless it is `Whole`, the iteration may go past the end of K.
  template <bool Whole>
  __device__ __forceinline__ void iterate() {
    uint4 pieces[kChunks][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int half = i / kChunks, offset = i % kChunks * kChunkBytes;
      if (Whole || own_byte() + offset < shape_.bytes)
        pieces[i % kChunks][half] =
            load_streaming(reinterpret_cast<const uint4*>(weight_[half] + offset));
    }
    if constexpr (kQuantized) load_scales();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      TileWords quantized[2];
      memcpy(quantized, pieces[chunk], sizeof quantized);
      if constexpr (!kQuantized) {
        multiply_plain<Whole>(quantized, chunk);
      } else {
        multiply_quantized<Whole>(quantized, chunk);
      }
    }
  }

  /// Each chunk's, or with small groups every fourth subgroup's.
  __device__ __forceinline__ void load_scales() {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const uint32_t subgroup = iteration_ * kChunks * kChunkSubgroups +
                                (SmallGroups ? 4 * i + quad_ : i * kChunkSubgroups);
      const int64_t offset =
          lesser<uint32_t>(subgroup >> shape_.group_shift, shape_.scales - 1) * shape_.scale_stride;
      scales_[i][0] = scale_[0][offset], scales_[i][1] = scale_[1][offset];
    }
  }

  template <bool Whole, class Word>
  __device__ __forceinline__ void read_tokens(int eight, int offset, uint32_t* to) const {
    Word word = {};
    if (Whole || lane_k() + offset < shape_.size_k)
      word = *reinterpret_cast<const Word*>(x_[eight] + offset);
    memcpy(to, &word, sizeof word);
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_plain(const TileWords (&quantized)[2], int chunk) {
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      TileWords right;
      read_tokens<Whole, uint4>(j, chunk * kChunkK, right);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        multiply_add_eight<X>(
            acc_[j], {quantized[0][i], quantized[1][i], quantized[0][i + 1], quantized[1][i + 1]},
            right + i);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_quantized(TileWords (&quantized)[2], int chunk) {
    // An MMA adds over the four lanes, so they must hold weights of one group.
    if (SmallGroups) trade_words(quantized[0]), trade_words(quantized[1]);
    float plain[Tokens / 8][4] = {};
#pragma unroll
    for (int nth = 0; nth < kChunkSubgroups; ++nth) {
      TileWords left[2];
      convert_subgroup<X, Bits>(
          left, [&](int word, int half) { return quantized[half][nth * Bits / 4 + word]; });
      const int offset = chunk * kChunkK + nth * (SmallGroups ? kSubgroup : kSubgroup / 4);
#pragma unroll
      for (int j = 0; j < Tokens / 8; ++j) {
        TileWords right;
        if constexpr (kLaneK == 4) {
          read_tokens<Whole, uint2>(j, offset, right);
          read_tokens<Whole, uint2>(j, offset + 16, right + 2);
        } else {
          read_tokens<Whole, uint4>(j, offset, right);
        }
        multiply_add_eight<X>(plain[j], left[0], right);
        multiply_add_eight<X>(plain[j], left[1], right + 2);
      }
      if constexpr (SmallGroups) {
        const int subgroup = chunk * kChunkSubgroups + nth,
                  holder = tile_lane() - quad_ + subgroup % 4;
        add_scaled(plain, {team_shuffle(scales_[subgroup / 4][0], holder),
                           team_shuffle(scales_[subgroup / 4][1], holder)});
      }
    }
    if constexpr (!SmallGroups) add_scaled(plain, scales_[chunk]);
  }

  /// Moves `plain` into the accumulators.
  __device__ __forceinline__ void add_scaled(float (&plain)[Tokens / 8][4],
                                             const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      acc_[i / 4][i % 4] += plain[i / 4][i % 4] * scales[i / 2 % 2];
      plain[i / 4][i % 4] = 0;
    }
  }

  const StripShape& shape_;
  Acc acc_[Tokens / 8][4] = {};
  const uint32_t quad_ = tile_lane() % 4;
  uint32_t iteration_ = team_shuffle(tile_team(), 0);
  const uint8_t* weight_[2];
  const float* scale_[2];
  const X* x_[Tokens / 8];
  float scales_[kScales][2];
};

}  // namespace polykern::linear
