// 16 x 16 matrices spread over 32 lanes, and their products: on tensor cores for float16, and by
// plain arithmetic for float32. All 32 lanes must call each function together.
//
// Lane 4r + c holds columns 2c and 2c + 1 of row r in each 8 x 8 block. The blocks come in the
// order top left, bottom left, top right, bottom right.
#pragma once

#include "gpu/pairs.cuh"
#include "gpu/vendor_matrix.cuh"
#include "runtime/portable.h"

namespace polykern::gpu {

constexpr int kTile = 16;
constexpr int kTileLanes = 32;

__device__ __forceinline__ int tile_lane() { return threadIdx.x % kTileLanes; }
/// Which 32 lanes of the block this thread is among.
__device__ __forceinline__ int tile_team() { return threadIdx.x / kTileLanes; }

/// Where this lane's element i lies.
__device__ __forceinline__ int tile_row(int i) { return tile_lane() / 4 + (i & 2) * 4; }
__device__ __forceinline__ int tile_column(int i) {
  return tile_lane() % 4 * 2 + (i & 1) + (i & 4) * 2;
}

/// A row of a matrix in shared memory, padded so that a tile's rows fall in different banks.
template <class T, int Columns>
using PaddedRow = T[Columns + 16 / sizeof(T)];

/// Whether a matrix in memory is used as it lies, or transposed.
enum class Read { plain, transposed };

template <class T>
struct Tile;

template <>
struct Tile<float> {
  float x[8];

  __device__ __forceinline__ static Tile of(const Tile& sums) { return sums; }
  __device__ __forceinline__ Tile sums() const { return *this; }

  __device__ __forceinline__ Tile operator*(float factor) const {
    Tile product;
#pragma unroll
    for (int i = 0; i < 8; ++i) product.x[i] = x[i] * factor;
    return product;
  }

  template <Read How>
  __device__ __forceinline__ static Tile load(const float* from, int pitch) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.x[i] = from[place<How>(i, pitch)];
    return tile;
  }

  template <Read How>
  __device__ __forceinline__ void store(float* to, int pitch) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[place<How>(i, pitch)] = x[i];
  }

 private:
  template <Read How>
  __device__ __forceinline__ static int place(int i, int pitch) {
    return How == Read::plain ? tile_row(i) * pitch + tile_column(i)
                              : tile_column(i) * pitch + tile_row(i);
  }
};

using Sums = Tile<float>;

/// `As` may name bfloat16 for a tile that is only being moved.
template <>
struct Tile<Float16> {
  TileWords words;

  template <class As = Float16>
  __device__ __forceinline__ static Tile of(const Sums& sums) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) tile.words[i] = pack_pair<As>(sums.x[2 * i], sums.x[2 * i + 1]);
    return tile;
  }

  template <class As = Float16>
  __device__ __forceinline__ Sums sums() const {
    Sums sums;
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack_pair<As>(words[i], sums.x + 2 * i);
    return sums;
  }

  /// From shared memory. The right side of a product wants each block flipped.
  template <Read How, bool FlipBlocks = false>
  __device__ __forceinline__ static Tile load(const Float16* from, int pitch) {
    constexpr bool kTransposed = How == Read::transposed;
    const int first = tile_lane() & 8, second = tile_lane() / 2 & 8;
    const int row = tile_lane() % 8 + (kTransposed ? second : first);
    Tile tile;
    load_matrix<kTransposed != FlipBlocks>(tile.words,
                                           from + row * pitch + (kTransposed ? first : second));
    return tile;
  }

  /// Writes the first `rows` and `columns`, a multiple of 8, of the matrix in memory.
  template <Read How>
  __device__ __forceinline__ void store(Float16* to, int64_t pitch, int rows = kTile,
                                        int columns = kTile) const {
    TileWords w = {words[0], words[1], words[2], words[3]};
    if constexpr (How == Read::transposed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = transpose_block(words[i % 2 * 2 + i / 2]);
    }
    // Four lanes trade words until each holds one block's whole row.
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t &low = w[pair * (3 - bit)], &high = w[pair * (3 - bit) + bit];
        const bool upper = tile_lane() & bit;
        const uint32_t received = shuffle_xor(upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
    const int row = tile_lane() / 4 + tile_lane() % 2 * 8, column = (tile_lane() & 2) * 4;
    if (row < rows && column < columns) {
      *reinterpret_cast<uint4*>(to + row * pitch + column) = {w[0], w[1], w[2], w[3]};
    }
  }
};

/// The left side of products. The right side is in shared memory, or anywhere for float32.
template <class T>
class Left;

template <>
class Left<Float16> {
 public:
  Left() = default;
  __device__ __forceinline__ explicit Left(const Tile<Float16>& tile) : tile_(tile) {}

  template <Read How>
  __device__ __forceinline__ void add_product(Sums& sums, const Float16* right, int pitch) const {
    multiply_add(sums.x, tile_.words, Tile<Float16>::load<How, true>(right, pitch).words);
  }

 private:
  Tile<Float16> tile_;
};

template <>
class Left<float> {
 public:
  Left() = default;
  __device__ __forceinline__ explicit Left(const Sums& tile) {
#pragma unroll
    for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        rows_[i / 2 % 2][2 * holder + i % 2 + i / 4 * 8] =
            shuffle(tile.x[i], threadIdx.x % kWaveSize / 4 * 4 + holder);
      }
    }
  }

  template <Read How>
  __device__ __forceinline__ void add_product(Sums& sums, const float* right, int pitch) const {
#pragma unroll
    for (int k = 0; k < kTile; k += 4) {
#pragma unroll
      for (int block = 0; block < 8; block += 4) {
        float terms[2][4];
        read<How>(terms, right, pitch, k, tile_column(block));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int step = i / 4, row = i / 2 % 2, column = i % 2;
          sums.x[block + i % 4] += rows_[row][k + step] * terms[column][step];
        }
      }
    }
  }

 private:
  /// Rows k to k + 3 of two neighbouring columns.
  template <Read How>
  __device__ __forceinline__ static void read(float (&terms)[2][4], const float* right, int pitch,
                                              int k, int column) {
    if constexpr (How == Read::plain) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float2 two = *reinterpret_cast<const float2*>(right + (k + step) * pitch + column);
        terms[0][step] = two.x, terms[1][step] = two.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 four = *reinterpret_cast<const float4*>(right + (column + i) * pitch + k);
        terms[i][0] = four.x, terms[i][1] = four.y, terms[i][2] = four.z, terms[i][3] = four.w;
      }
    }
  }

  float rows_[2][kTile];
};

// The same for a matrix of padded rows, with the tile's corner at (row, column).

template <Read How, class T, int Pitch>
__device__ __forceinline__ Tile<T> load_tile(const T (*matrix)[Pitch], int row, int column) {
  return Tile<T>::template load<How>(&matrix[row][column], Pitch);
}

template <Read How, class T, int Pitch>
__device__ __forceinline__ void add_product(Sums& sums, const Left<T>& left,
                                            const T (*matrix)[Pitch], int row, int column) {
  left.template add_product<How>(sums, &matrix[row][column], Pitch);
}

/// Calls `body(row, column)` for each of a matrix's 16-byte pieces that falls to this thread.
template <class T, int Rows, int Columns, int Threads, class Body>
__device__ __forceinline__ void for_each_piece(const Body& body) {
  constexpr int kWidth = 16 / sizeof(T), kAcross = Columns / kWidth, kDown = Threads / kAcross;
  static_assert(Threads % kAcross == 0);
#pragma unroll
  for (int first = 0; first < Rows; first += kDown) {
    const int row = first + threadIdx.x / kAcross;
    if (Rows % kDown == 0 || row < Rows) body(row, threadIdx.x % kAcross * kWidth);
  }
}

/// Starts to copy a matrix into padded rows, from `first_column` on. Zeros if it is not `present`.
template <int Rows, int Columns, int Threads, class T, int Pitch>
__device__ __forceinline__ void start_matrix_copy(T (*to)[Pitch], int first_column, const T* from,
                                                  int from_pitch, bool present = true) {
  for_each_piece<T, Rows, Columns, Threads>([&](int row, int column) {
    start_copy(&to[row][first_column + column], from + row * from_pitch + column, present);
  });
}

}  // namespace polykern::gpu
