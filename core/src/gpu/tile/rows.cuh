// Moving rows between tensors and tiles. Rows move in pieces of 16 bytes where their layout allows,
// and element by element otherwise.
#pragma once

#include "gpu/tile/tile.cuh"

namespace polykern::gpu {

/// What the rows of a tensor's last axis have in common.
struct RowLayout {
  int64_t stride;
  int size;
  bool aligned;

  RowLayout() = default;
  template <int Rank>
  RowLayout(const Strided<Rank>& tensor, int size)
      : stride(tensor.inner_stride()),
        size(size),
        aligned(widest_pack({tensor}, size) * size_of(tensor.dtype) == 16) {}

  POLYKERN_INLINE static RowLayout whole_pieces(int size) {
    RowLayout layout;
    layout.stride = 1, layout.size = size, layout.aligned = true;
    return layout;
  }
};

template <class T>
constexpr int kPieceWidth = 16 / sizeof(T);

/// The first `count` elements, and then zeros.
template <class Word>
__device__ POLYKERN_NOINLINE uint4 gather_piece(const Word* from, int64_t stride, int count) {
  Word words[kPieceWidth<Word>];
#pragma unroll
  for (int i = 0; i < kPieceWidth<Word>; ++i) words[i] = i < count ? from[i * stride] : 0;
  uint4 piece;
  memcpy(&piece, words, sizeof piece);
  return piece;
}

template <class Word>
__device__ POLYKERN_NOINLINE void scatter_piece(Word* to, int64_t stride, int count, uint4 piece) {
  Word words[kPieceWidth<Word>];
  memcpy(words, &piece, sizeof piece);
#pragma unroll
  for (int i = 0; i < kPieceWidth<Word>; ++i) {
    if (i < count) to[i * stride] = words[i];
  }
}

/// Zeros past the row's end, or if `row` is null.
template <class T>
__device__ __forceinline__ uint4 read_piece(const T* row, int column, const RowLayout& layout) {
  if (!row || column >= layout.size) return {};
  if (layout.aligned) return *reinterpret_cast<const uint4*>(row + column);
  using Word = typename WordOf<sizeof(T)>::type;
  return gather_piece(reinterpret_cast<const Word*>(row) + column * layout.stride, layout.stride,
                      layout.size - column);
}

template <class T>
__device__ __forceinline__ void write_piece(T* row, int column, const RowLayout& layout,
                                            uint4 piece) {
  if (!row || column >= layout.size) return;
  using Word = typename WordOf<sizeof(T)>::type;
  if (layout.aligned) {
    *reinterpret_cast<uint4*>(row + column) = piece;
  } else {
    scatter_piece(reinterpret_cast<Word*>(row) + column * layout.stride, layout.stride,
                  layout.size - column, piece);
  }
}

/// The rows and columns that a block's threads cover with a piece each, and this thread's corner.
template <class T, int Columns, int Threads>
struct PieceWalk {
  static constexpr int kPieces = Columns / kPieceWidth<T>,
                       kSide = lesser(kPieces & -kPieces, Threads);
  static constexpr int kDown = Threads / kSide, kAcross = kSide * kPieceWidth<T>;

  __device__ __forceinline__ static int top() { return threadIdx.x / kSide; }
  __device__ __forceinline__ static int left() { return threadIdx.x % kSide * kPieceWidth<T>; }
};

/// The block starts to fill a matrix. Rows `first` to `end` are at `row_at(row)`, and all else is
/// zero. Nothing outside them is read, though `row_at` may be asked.
template <int Threads, bool Streaming = false, class T, int Rows, int Columns, int Pad, class RowAt>
__device__ __forceinline__ void start_rows(Padded<T, Rows, Columns, Pad>& to, int first, int end,
                                           const RowLayout& layout, const RowAt& row_at) {
  using Walk = PieceWalk<T, Columns, Threads>;
  constexpr int kDown = Walk::kDown;
  static_assert(Rows % kDown == 0);
  const int top = Walk::top(), left = Walk::left();
  if (layout.aligned) {
#pragma unroll
    for (int down = 0; down < Rows; down += kDown) {
      const int row = top + down;
      const T* from = row_at(row) + left;
#pragma unroll
      for (int across = 0; across < Columns; across += Walk::kAcross) {
        (Streaming ? start_streaming_copy : start_copy)(
            to.at(row, left + across), from + across,
            row >= first && row < end && left + across < layout.size);
      }
    }
    return;
  }
#pragma unroll 1
  for (int row = top; row < Rows; row += kDown) {
    const T* from = row >= first && row < end ? row_at(row) : nullptr;
#pragma unroll 1
    for (int column = left; column < Columns; column += Walk::kAcross) {
      *reinterpret_cast<uint4*>(to.at(row, column)) = read_piece(from, column, layout);
    }
  }
}

/// Likewise for rows that are `pitch` apart, which takes few instructions if they fill the matrix.
template <int Threads, bool Streaming = false, class T, int Rows, int Columns, int Pad>
__device__ __forceinline__ void start_rows(Padded<T, Rows, Columns, Pad>& to, int first, int end,
                                           const RowLayout& layout, const T* from, int64_t pitch) {
  using Walk = PieceWalk<T, Columns, Threads>;
  if (!layout.aligned || layout.size < Columns || first > 0 || end < Rows) {
    return start_rows<Threads, Streaming>(to, first, end, layout,
                                          [&](int row) { return from + row * pitch; });
  }
  from += Walk::top() * pitch + Walk::left();
#pragma unroll
  for (int down = 0; down < Rows; down += Walk::kDown, from += Walk::kDown * pitch) {
#pragma unroll
    for (int across = 0; across < Columns; across += Walk::kAcross)
      (Streaming ? start_streaming_copy : start_copy)(
          to.at(Walk::top() + down, Walk::left() + across), from + across, true);
  }
}

/// Multiplies each of this lane's two rows of some tiles by a factor.
template <int Count>
__device__ __forceinline__ void scale_rows(Accumulator (&acc)[Count], const float (&factors)[2]) {
#pragma unroll
  for (int j = 0; j < 8 * Count; ++j) acc[j / 8].x[j % 8] *= factors[j / 2 % 2];
}

/// Writes tiles that lie side by side, from `column` on. This lane's two rows of them go to `rows`,
/// unless those are null.
template <class T, int Count>
__device__ __forceinline__ void write_rows(T* const (&rows)[2], int column, const RowLayout& layout,
                                           const Accumulator (&acc)[Count]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto element = [&](int block, int i) {
      return acc[block / 2].x[block % 2 * 4 + half * 2 + i];
    };
    // Lanes trade what they hold of 8 x 8 blocks, until each has a whole piece.
    if constexpr (sizeof(T) == 2) {
      static_assert(Count % 2 == 0);
#pragma unroll
      for (int block = 0; block < 2 * Count; block += 4) {
        TileWords words;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = pack_pair<T>(element(block + i, 0), element(block + i, 1));
        write_piece(rows[half], column + (block + tile_lane() % 4) * 8, layout, trade_words(words));
      }
    } else {
      const bool odd = tile_lane() & 1;
#pragma unroll
      for (int block = 0; block < 2 * Count; block += 2) {
        uint32_t low[2], high[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float own = element(block, i), next = element(block + 1, i);
          const float received = shuffle_xor(odd ? own : next, 1);
          low[i] = __float_as_uint(odd ? received : own);
          high[i] = __float_as_uint(odd ? next : received);
        }
        write_piece(rows[half], column + (block + odd) * 8 + (tile_lane() & 2) * 2, layout,
                    {low[0], low[1], high[0], high[1]});
      }
    }
  }
}

}  // namespace polykern::gpu
