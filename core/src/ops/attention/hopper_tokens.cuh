// How Hopper's kernels read tokens: by the copy engine, into swizzled panels of 64 channels.
#pragma once

#include "gpu/hopper_ring.cuh"
#include "gpu/vendor_hopper_products.cuh"
#include "gpu/vendor_tensor_map.cuh"
#include "ops/attention/kernels.h"

namespace polykern::attention {

constexpr int kWorkerGroups = 2, kWorkerWarps = 4 * kWorkerGroups;
constexpr int kHopperThreads = (kWorkerGroups + 1) * gpu::hopper::kGroupThreads;
constexpr int kGroupRows = 64;

/// Steps are given two axes: a window of `tile` steps, and where that window ends. A copy can thus
/// put the window's end at its sequence's, and get zeros for the steps beyond, which may hold NaN.
gpu::hopper::TensorMap map_tokens(const Strided<4>& tokens, const Sequences& batch, int64_t heads,
                                  int size, int tile);

/// Whether `map_tokens` can take the tensor.
bool can_be_mapped(const Strided<4>& tokens, int size);

/// Calls `body<T, Size>()` with the call's dtype and the least head size that holds its heads.
template <class Body>
void with_hopper_sizes(const Inputs& in, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    if (greater(in.size, in.value_size) <= 64) return body.template operator()<T, 64>();
    body.template operator()<T, 128>();
  };
  in.q.dtype == DType::float16 ? with_type(gpu::Float16{}) : with_type(gpu::BFloat16{});
}

/// The first `count` steps of a tile, from `step` on.
struct TokenRun {
  int row, head, step, count;
};

template <class T, int Rows, int Columns>
struct alignas(1024) Panels {
  static constexpr int kPanelBytes = Rows * gpu::hopper::kPanelRowBytes;
  T rows[Columns / gpu::kPanelColumns][Rows][gpu::kPanelColumns];

#if POLYKERN_HOPPER
  __device__ __forceinline__ void start_copy(const gpu::hopper::TensorMap& map, TokenRun run,
                                             uint64_t& barrier) {
    const int count = clamped(run.count, 0, Rows);
#pragma unroll
    for (int panel = 0; panel < Columns / gpu::kPanelColumns; ++panel) {
      gpu::hopper::start_box_copy(
          rows[panel], &map,
          {panel * gpu::kPanelColumns, Rows - count, run.step + count, run.head, run.row}, barrier);
    }
  }

  __device__ __forceinline__ T* own_piece(int row, int column) {
    const int lane = gpu::tile_lane(), own = column % gpu::kPanelColumns + lane / 16 * 8;
    return &rows[column / gpu::kPanelColumns][row + lane % 16][own ^ lane % 8 * 8];
  }

  __device__ __forceinline__ gpu::Tile<T> load(int row, int column) {
    gpu::Tile<T> tile;
    gpu::load_matrix<false>(tile.words, own_piece(row, column));
    return tile;
  }

  __device__ __forceinline__ void store(const gpu::Tile<T>& tile, int row, int column) {
    gpu::hopper::store_matrix(own_piece(row, column), tile.words);
  }

  /// A warp writes tiles to `count` rows of `size` channels, in whole cache lines. They pass
  /// through the 16 rows here from `row` on, which a copy may then overwrite.
  __device__ __forceinline__ void write_through(int row,
                                                const gpu::Sums (&sums)[Columns / gpu::kTile],
                                                T* to, int64_t pitch, int count, int size) {
#pragma unroll
    for (int j = 0; j < Columns / gpu::kTile; ++j)
      store(gpu::Tile<T>::of(sums[j]), row, j * gpu::kTile);
    gpu::hopper::publish_shared();
    gpu::sync_wave();
    const int top = gpu::tile_lane() / 8, left = gpu::tile_lane() % 8 * 8;
    to += top * pitch + left;
#pragma unroll
    for (int down = top, i = 0; i < 4; ++i, down += 4, to += 4 * pitch) {
#pragma unroll
      for (int panel = 0; panel < Columns / gpu::kPanelColumns; ++panel) {
        const auto piece = gpu::Pack<T, 8>::load(&rows[panel][row + down][left ^ down % 8 * 8]);
        if (down < count && panel * gpu::kPanelColumns + left < size)
          piece.store(to + panel * gpu::kPanelColumns);
      }
    }
  }

  /// For sums along the rows from `row` on.
  __device__ __forceinline__ auto along(int row = 0) const {
    return gpu::hopper::Operand<false>::at(rows[0][row]);
  }
  /// From `along` to the terms from 16 * `step` on.
  __device__ __forceinline__ static int along_offset(int step) {
    return step / 4 * kPanelBytes + step % 4 * gpu::kTile * sizeof(T);
  }

  /// For sums down the columns from a panel on.
  __device__ __forceinline__ auto down(int panel = 0) const {
    return gpu::hopper::Operand<true>::at(rows[panel], kPanelBytes);
  }
  __device__ __forceinline__ static int down_offset(int step) {
    return step * gpu::kTile * gpu::hopper::kPanelRowBytes;
  }
#endif
};

#if POLYKERN_HOPPER

/// Starts sums = 64 rows of `left`, from `row` on, times the transpose of `right`.
template <class T, int LeftRows, int Rows, int Size>
__device__ __forceinline__ void start_dots(gpu::Sums (&sums)[Rows / gpu::kTile],
                                           const Panels<T, LeftRows, Size>& left, int row,
                                           const Panels<T, Rows, Size>& right) {
  const auto a = left.along(row), b = right.along();
  gpu::hopper::begin_products();
#pragma unroll
  for (int step = 0; step < Size / gpu::kTile; ++step) {
    gpu::hopper::start_product<T, Rows / gpu::kTile>(sums, a + left.along_offset(step),
                                                     b + right.along_offset(step), step > 0);
  }
  gpu::hopper::group_products();
}

/// Likewise, from registers.
template <class T, int Rows, int Size>
__device__ __forceinline__ void start_dots(gpu::Sums (&sums)[Rows / gpu::kTile],
                                           gpu::Tile<T> (&left)[Size / gpu::kTile],
                                           const Panels<T, Rows, Size>& right) {
  const auto b = right.along();
  gpu::hopper::pin(left);
  gpu::hopper::begin_products();
#pragma unroll
  for (int step = 0; step < Size / gpu::kTile; ++step) {
    gpu::hopper::start_product<T, Rows / gpu::kTile>(sums, left[step].words,
                                                     b + right.along_offset(step), step > 0);
  }
  gpu::hopper::group_products();
}

/// Starts sums += weights times `right`.
template <class T, int Rows, int Size>
__device__ __forceinline__ void start_weighted(gpu::Sums (&sums)[Size / gpu::kTile],
                                               gpu::Tile<T> (&weights)[Rows / gpu::kTile],
                                               const Panels<T, Rows, Size>& right) {
  const auto b = right.down();
  gpu::hopper::pin(sums), gpu::hopper::pin(weights);
  gpu::hopper::begin_products();
#pragma unroll
  for (int step = 0; step < Rows / gpu::kTile; ++step)
    gpu::hopper::start_product<T, Size / gpu::kTile>(sums, weights[step].words,
                                                     b + right.down_offset(step));
  gpu::hopper::group_products();
}

#endif

}  // namespace polykern::attention
