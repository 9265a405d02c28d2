// float32 products on NVIDIA's tensor cores, as 3xTF32. Each operand is a high and a low TF32 part,
// which together hold 22 of its 24 bits. An infinity gives NaN.
#pragma once

#include "gpu/tile/tile.cuh"

namespace polykern::gpu {

#if POLYKERN_CUDA

/// It serves as `Left<float>`. A product has the same bits as that of the transposes, since the two
/// mixed terms share an MMA.
class SplitLeft {
 public:
  __device__ __forceinline__ explicit SplitLeft(const Accumulator& tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) split(tile.x[i], high_[i], low_[i]);
  }

  template <Read How, class Matrix>
  __device__ __forceinline__ void add_product(Accumulator& acc, Matrix& right, int row,
                                              int column) const {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      // Summed apart, since tensor cores truncate their sums.
      float sum[4] = {};
      uint32_t high[4], low[4];
      const int n = block * 8 + tile_row(0);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const int k = tile_column(i);
        const float2 two =
            How == Read::plain
                ? float2{*right.at(row + k, column + n), *right.at(row + k + 1, column + n)}
                : *reinterpret_cast<float2*>(right.at(row + n, column + k));
        split(two.x, high[i / 2], low[i / 2]), split(two.y, high[i / 2 + 1], low[i / 2 + 1]);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int i = k / 2 * 4 + k % 2;
        multiply_add_tf32(sum, {low_[i], low_[i + 2], high_[i], high_[i + 2]}, {high[k], low[k]});
      }
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        multiply_add_tf32(sum, {high_[i], high_[i + 2], high_[i + 1], high_[i + 3]},
                          {high[i / 2], high[i / 2 + 1]});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) acc.x[block * 4 + i] += sum[i];
    }
  }

 private:
  /// The MMA drops the low part's last bits by itself.
  __device__ __forceinline__ static void split(float x, uint32_t& high, uint32_t& low) {
    high = (__float_as_uint(x) + 0x1000) & ~0x1fffu;
    low = __float_as_uint(x - __uint_as_float(high));
  }

  __device__ __forceinline__ static void multiply_add_tf32(float (&c)[4], const TileWords& a,
                                                           const uint32_t (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }

  uint32_t high_[8], low_[8];
};

#else
using SplitLeft = Left<float>;
#endif

}  // namespace polykern::gpu
