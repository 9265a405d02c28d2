// Split-KV: what a split of the keys leaves for each row, and how those are joined.
#pragma once

#include "ops/attention/gpu/softmax.cuh"

namespace polykern::attention {

/// Four channels of a row's accumulators over some of its keys.
struct Part {
  RowTotal row = {-INFINITY, 0};
  float acc[4] = {};

  __device__ __forceinline__ void operator+=(const Part& other) {
    float own, theirs;
    row.join(other.row, own, theirs);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = acc[i] * own + other.acc[i] * theirs;
  }

  /// Once it has all the keys.
  __device__ __forceinline__ void write(const Forward& pass, int64_t batch_row, int64_t step,
                                        int head, int channel) {
    const float factor = row.close(pass, head);
    if (channel == 0) row.write(pass, batch_row, head, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < pass.value_size)
        gpu::store_any(pass.out, pass.out.offset(batch_row, step, head, channel + i),
                       acc[i] * factor);
    }
  }
};

struct Partials {
  RowTotal* totals = nullptr;
  float* acc = nullptr;
  int size = 0;  ///< A multiple of 4.

  Partials() = default;
  Partials(int64_t rows, int size, Workspace& workspace)
      : totals(workspace.take<RowTotal>(rows)),
        acc(workspace.take<float>(rows * size)),
        size(size) {}

  /// A team keeps up to 16 rows, from `first` on.
  template <int Width>
  __device__ __forceinline__ void keep(int64_t first, int count, const Softmax& softmax,
                                       float score_scale,
                                       const gpu::Accumulator (&out)[Width]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = gpu::tile_row(2 * half), left = gpu::tile_column(0);
      const RowTotal total = softmax.finish(half, score_scale);
      if (own >= count) continue;
      if (left == 0) totals[first + own] = total;
      float2* to = reinterpret_cast<float2*>(acc + (first + own) * size + left);
#pragma unroll
      for (int block = 0; block < 2 * Width; ++block) {
        const float* two = out[block / 2].x + block % 2 * 4 + half * 2;
        if (block * 8 + left < size) to[block * 4] = {two[0], two[1]};
      }
    }
  }

  __device__ __forceinline__ Part read(int64_t row, int channel) const {
    Part part{totals[row]};
    gpu::Pack<float, 4>::load(acc + row * size + channel).unpack(part.acc);
    return part;
  }
};

}  // namespace polykern::attention
