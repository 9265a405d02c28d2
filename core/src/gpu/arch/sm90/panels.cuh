// Matrices of 16-bit floats in swizzled panels of 64 columns, for warp-specialised kernels with one
// producer warpgroup and two consumer ones.
#pragma once

#include "gpu/arch/cuda/tensor_map.cuh"
#include "gpu/arch/sm90/pipeline.cuh"
#include "gpu/arch/sm90/wgmma.cuh"

namespace polykern::gpu::hopper {

constexpr int kConsumerWarpgroups = 2, kConsumerWarps = 4 * kConsumerWarpgroups;
constexpr int kHopperThreads = (kConsumerWarpgroups + 1) * kWarpgroupThreads;
constexpr int kWarpgroupRows = 64;

template <class T, int Rows, int Columns>
struct alignas(1024) Panels {
  static constexpr int kPanelBytes = Rows * kPanelRowBytes;
  static constexpr int kPanels = (Columns + kPanelColumns - 1) / kPanelColumns;
  T rows[kPanels][Rows][kPanelColumns];

#if POLYKERN_HOPPER
  __device__ __forceinline__ T* at(uint32_t row, uint32_t column) {
    return &rows[column / kPanelColumns][row][column % kPanelColumns ^ (row & 7) * 8];
  }

  __device__ __forceinline__ T* own_piece(int row, int column) {
    const int lane = tile_lane(), own = column % kPanelColumns + lane / 16 * 8;
    return &rows[column / kPanelColumns][row + lane % 16][own ^ lane % 8 * 8];
  }

  __device__ __forceinline__ Tile<T> load(int row, int column) {
    Tile<T> tile;
    load_matrix<false>(tile.words, [&](int) { return own_piece(row, column); });
    return tile;
  }

  __device__ __forceinline__ void store(const Tile<T>& tile, int row, int column) {
    store_matrix(own_piece(row, column), tile.words);
  }

  __device__ __forceinline__ void store_transposed(const Tile<T>& tile, int row, int column) {
    const TileWords& w = tile.words;
    store_transposed_matrix(own_piece(row, column), {w[0], w[2], w[1], w[3]});
  }

  /// A warp writes tiles to `count` rows of `size` channels, which start at `row_at(i)`, in whole
  /// cache lines. They pass through the 16 rows here from `row` on.
  template <class RowAt>
  __device__ __forceinline__ void write_through(int row, const Accumulator (&acc)[Columns / kTile],
                                                int count, int size, const RowAt& row_at) {
#pragma unroll
    for (int j = 0; j < Columns / kTile; ++j) store(Tile<T>::of(acc[j]), row, j * kTile);
    sync_wave();
    const int left = tile_lane() % 8 * 8;
#pragma unroll
    for (int down = tile_lane() / 8, i = 0; i < 4; ++i, down += 4) {
      T* const to = row_at(down) + left;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto piece = Pack<T, 8>::load(&rows[panel][row + down][left ^ down % 8 * 8]);
        if (down < count && panel * kPanelColumns + left < size)
          piece.store(to + panel * kPanelColumns);
      }
    }
  }

  /// As a K-major operand, from `row` on.
  __device__ __forceinline__ auto k_major(int row = 0) const {
    return Operand<false>::at(rows[0][row]);
  }
  /// From `k_major` to k = 16 * `step`.
  __device__ __forceinline__ static int k_major_offset(int step) {
    return step / 4 * kPanelBytes + step % 4 * kTile * sizeof(T);
  }

  /// As an MN-major operand, from a panel on.
  __device__ __forceinline__ auto mn_major(int panel = 0) const {
    return Operand<true>::at(rows[panel], kPanelBytes);
  }
  __device__ __forceinline__ static int mn_major_offset(int step) {
    return step * kTile * kPanelRowBytes;
  }
#endif
};

#if POLYKERN_HOPPER

/// Starts acc = 64 rows of `left`, from `row` on, times the transpose of `right`.
template <class T, int LeftRows, int Rows, int Size>
__device__ __forceinline__ void start_dots(Accumulator (&acc)[Rows / kTile],
                                           const Panels<T, LeftRows, Size>& left, int row,
                                           const Panels<T, Rows, Size>& right) {
  const auto a = left.k_major(row), b = right.k_major();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Size / kTile; ++step) {
    wgmma<T, Rows / kTile>(acc, a + left.k_major_offset(step), b + right.k_major_offset(step),
                           step > 0);
  }
  wgmma_commit();
}

/// Likewise, from registers.
template <class T, int Rows, int Size>
__device__ __forceinline__ void start_dots(Accumulator (&acc)[Rows / kTile],
                                           Tile<T> (&left)[Size / kTile],
                                           const Panels<T, Rows, Size>& right) {
  const auto b = right.k_major();
  fence_operand(left);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Size / kTile; ++step) {
    wgmma<T, Rows / kTile>(acc, left[step].words, b + right.k_major_offset(step), step > 0);
  }
  wgmma_commit();
}

/// Starts acc += weights times `right`.
template <class T, int Rows, int Size>
__device__ __forceinline__ void start_weighted(Accumulator (&acc)[Size / kTile],
                                               Tile<T> (&weights)[Rows / kTile],
                                               const Panels<T, Rows, Size>& right) {
  const auto b = right.mn_major();
  fence_operand(acc), fence_operand(weights);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Rows / kTile; ++step)
    wgmma<T, Size / kTile>(acc, weights[step].words, b + right.mn_major_offset(step));
  wgmma_commit();
}

#endif

}  // namespace polykern::gpu::hopper
