// Dot products of raw q and k on tensor cores, for heads with one gate. The rows go straight from
// global memory into fragments, since the order of the channels in a sum does not matter.
#pragma once

#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

/// A chunk of q or k in 32 channels.
class TokenRows {
 public:
  static constexpr int kChannels = 2 * kTile;

  /// This lane's corner of a head's tokens, from `step` on.
  struct Source {
    const uint4* corner;
    int pitch, tokens, channels;

    __device__ __forceinline__ Source(const Inputs& in, const Strided<4>& tensor, int64_t row,
                                      int64_t step, int tokens, int head)
        : corner(reinterpret_cast<const uint4*>(
                     tensor.at<uint16_t>(row, step + tile_row(0), head, 0)) +
                 tile_lane() % 4),
          pitch(pitch_of(tensor)),
          tokens(tokens - tile_row(0)),
          channels(in.key_size - tile_lane() % 4 * 8) {}
  };

  TokenRows() = default;
  /// Zeros stand past the tokens, and past the last key.
  __device__ __forceinline__ TokenRows(const Source& from, int token, int channel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = {};
      if (token + 8 * half < from.tokens && channel < from.channels)
        rows_[half] = moved(from.corner, token + 8 * half, from.pitch)[channel / 8];
    }
  }

  /// acc += these rows times the transpose of the others.
  template <class T>
  __device__ __forceinline__ void add_dots(Accumulator& acc, const TokenRows& others) const {
    const uint4 &a = rows_[0], &b = rows_[1], &c = others.rows_[0], &d = others.rows_[1];
    multiply_add<T>(acc.x, {a.x, b.x, a.y, b.y}, {c.x, c.y, d.x, d.y});
    multiply_add<T>(acc.x, {a.z, b.z, a.w, b.w}, {c.z, c.w, d.z, d.w});
  }

 private:
  uint4 rows_[2];
};

/// Calls `body` with a value of q's type.
template <class Body>
__device__ __forceinline__ void with_input_type(const Job& job, const Body& body) {
  job.is_bfloat16() ? body(BFloat16{}) : body(Float16{});
}

/// Calls `body(row, element)` for the diagonal elements of a tile that this lane holds.
template <class Body>
__device__ __forceinline__ void for_diagonal(const Accumulator& tile, const Body& body) {
  const int row = tile_row(0);
  if (tile_lane() % 4 != row / 2) return;
  body(row, row % 2 ? tile.x[1] : tile.x[0]), body(row + 8, row % 2 ? tile.x[7] : tile.x[6]);
}

}  // namespace polykern::kda::tensor_cores
