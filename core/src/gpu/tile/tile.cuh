// 16 x 16 matrices spread over a team of 32 lanes, and their products: on tensor cores for 16-bit
// floats, and by plain arithmetic for float32. The whole team must call each function together.
//
// Lane 4r + c holds columns 2c and 2c + 1 of row r in each 8 x 8 block. The blocks come in the
// order top left, bottom left, top right, bottom right.
#pragma once

#include "gpu/pairs.cuh"
#include "gpu/tile/matrices.cuh"

namespace polykern::gpu {

constexpr int kTileLanes = 32;

__device__ __forceinline__ int tile_lane() { return threadIdx.x % kTileLanes; }
__device__ __forceinline__ int tile_team() { return threadIdx.x / kTileLanes; }

/// Where this lane's element i lies.
__device__ __forceinline__ int tile_row(int i) { return tile_lane() / 4 + (i & 2) * 4; }
__device__ __forceinline__ int tile_column(int i) {
  return tile_lane() % 4 * 2 + (i & 1) + (i & 4) * 2;
}

/// Whether a matrix in memory is used as it lies, or transposed. In the functions below, `row` and
/// `column` give the corner of the tile as it lies.
enum class Read { plain, transposed };

template <class T>
struct Tile;

template <>
struct Tile<float> {
  float x[8];

  __device__ __forceinline__ static Tile of(const Tile& acc) { return acc; }
  __device__ __forceinline__ Tile as_accumulator() const { return *this; }

  __device__ __forceinline__ Tile operator*(float factor) const {
    Tile product;
#pragma unroll
    for (int i = 0; i < 8; ++i) product.x[i] = x[i] * factor;
    return product;
  }

  __device__ __forceinline__ void operator+=(const Tile& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] += other.x[i];
  }

  template <Read How, class Matrix>
  __device__ __forceinline__ static Tile load(Matrix&& matrix, int row = 0, int column = 0) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      tile.x[i] = How == Read::plain ? *matrix.at(row + tile_row(i), column + tile_column(i))
                                     : *matrix.at(row + tile_column(i), column + tile_row(i));
    }
    return tile;
  }

  template <class Matrix>
  __device__ __forceinline__ void store(Matrix&& matrix, int row = 0, int column = 0) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float* to = matrix.at(row + tile_row(i), column + tile_column(i));
      *reinterpret_cast<float2*>(to) = {x[i], x[i + 1]};
    }
  }
};

using Accumulator = Tile<float>;

/// Word i of lane j of each four lanes becomes word j of lane i.
__device__ __forceinline__ uint4 trade_words(TileWords& w) {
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
  return {w[0], w[1], w[2], w[3]};
}

/// Of 16-bit floats. `As` may name the other type for a tile that is only being moved.
template <class T>
struct Tile {
  TileWords words;

  template <class As = T>
  __device__ __forceinline__ static Tile of(const Accumulator& acc) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) tile.words[i] = pack_pair<As>(acc.x[2 * i], acc.x[2 * i + 1]);
    return tile;
  }

  template <class As = T>
  __device__ __forceinline__ Accumulator as_accumulator() const {
    Accumulator acc;
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack_pair<As>(words[i], acc.x + 2 * i);
    return acc;
  }

  /// From shared memory. The right side of a product wants each block flipped.
  template <Read How, bool FlipBlocks = false, class Matrix>
  __device__ __forceinline__ static Tile load(Matrix& matrix, int row = 0, int column = 0) {
    constexpr bool kTransposed = How == Read::transposed;
    Tile tile;
    load_matrix<kTransposed != FlipBlocks>(tile.words, [&](int lane) {
      const int first = lane & 8, second = lane / 2 & 8;
      return matrix.at(row + lane % 8 + (kTransposed ? second : first),
                       column + (kTransposed ? first : second));
    });
    return tile;
  }

  template <class Matrix>
  __device__ __forceinline__ void store(Matrix& matrix, int row, int column) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      T* to = matrix.at(row + tile_row(i), column + tile_column(i));
      *reinterpret_cast<uint32_t*>(to) = words[i / 2];
    }
  }
};

/// The left side of products. The right side is in shared memory, or anywhere for float32.
template <class T>
class Left {
 public:
  __device__ __forceinline__ explicit Left(const Tile<T>& tile) : tile_(tile) {}

  template <Read How, class Matrix>
  __device__ __forceinline__ void add_product(Accumulator& acc, Matrix& right, int row,
                                              int column) const {
    multiply_add<T>(acc.x, tile_.words,
                    Tile<T>::template load<How, true>(right, row, column).words);
  }

 private:
  Tile<T> tile_;
};

template <>
class Left<float> {
 public:
  __device__ __forceinline__ explicit Left(const Accumulator& tile) {
#pragma unroll
    for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        rows_[i / 2 % 2][2 * holder + i % 2 + i / 4 * 8] =
            team_shuffle(tile.x[i], threadIdx.x % kTileLanes / 4 * 4 + holder);
      }
    }
  }

  template <Read How, class Matrix>
  __device__ __forceinline__ void add_product(Accumulator& acc, Matrix& right, int row,
                                              int column) const {
    // Summed apart, so that the terms are not rounded to the size of a larger sum.
    Accumulator product = {};
#pragma unroll
    for (int k = 0; k < kTile; k += 4) {
#pragma unroll
      for (int block = 0; block < 8; block += 4) {
        float columns[2][4];  // Two neighbouring columns of the right side, from row k on.
        const int n = tile_column(block);
#pragma unroll
        for (int i = 0; i < (How == Read::plain ? 4 : 2); ++i) {
          if constexpr (How == Read::plain) {
            const float2 two = *reinterpret_cast<float2*>(right.at(row + k + i, column + n));
            columns[0][i] = two.x, columns[1][i] = two.y;
          } else {
            const float4 four = *reinterpret_cast<float4*>(right.at(row + n + i, column + k));
            columns[i][0] = four.x, columns[i][1] = four.y, columns[i][2] = four.z,
            columns[i][3] = four.w;
          }
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          product.x[block + i % 4] += rows_[i / 2 % 2][k + i / 4] * columns[i % 2][i / 4];
        }
      }
    }
    acc += product;
  }

 private:
  float rows_[2][kTile];
};

template <Read How, class T, class Matrix>
__device__ __forceinline__ void add_product(Accumulator& acc, const Left<T>& left, Matrix&& right,
                                            int row = 0, int column = 0) {
  left.template add_product<How>(acc, right, row, column);
}

/// Starts to copy `bytes` to shared memory with the team's lanes, or zeros if not `present`.
__device__ __forceinline__ void start_team_copy(void* to, const void* from, int bytes,
                                                bool present = true) {
#pragma unroll 4
  for (int first = 0; first < bytes; first += 16 * kTileLanes) {
    const int offset = first + 16 * tile_lane();
    if (bytes % (16 * kTileLanes) != 0 && offset >= bytes) break;
    start_copy(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset, present);
  }
}

}  // namespace polykern::gpu
