// How the grouped GEMM brings an expert's matrix into shared memory. A block's columns come in two
// halves, so that one may hold gates and the other their ups.
//
// `start` begins a step's copies into a stage. Once this thread's have arrived, `prepare` returns
// the two tiles, which are ready after the next sync.
#pragma once

#include "ops/experts/gpu/epilogue.cuh"

namespace polykern::experts {

/// The columns of the product that a half holds.
struct Half {
  int first, count;
};

/// A stack whose rows run along the product's K, or if it is MN-major along its columns.
struct OrientedStack {
  Strided<3> values, scale;
  RowLayout layout;
  int depth, group_shift;
  bool nibbles;
};

template <class T, int Columns, int Depth, bool MnMajor>
using HalfTile = Padded<T, MnMajor ? Depth : Columns / 2, MnMajor ? Columns / 2 : Depth>;

/// The part of the stored matrix that a half has in one step.
template <bool MnMajor>
struct Window {
  int row, rows, column, columns;

  __device__ __forceinline__ Window(const Half& half, int k0, int depth)
      : row(MnMajor ? k0 : half.first),
        rows(MnMajor ? depth - k0 : half.count),
        column(MnMajor ? half.first : k0),
        columns(MnMajor ? half.count : depth - k0) {}
};

template <class T, int Columns, int Depth, bool MnMajor>
struct FloatLoader {
  using Tile = HalfTile<T, Columns, Depth, MnMajor>;
  struct Stage {
    Tile halves[2];
  };
  struct Memory {};

  __device__ __forceinline__ static void start(Stage& stage, const OrientedStack& stack, int expert,
                                               const Half (&halves)[2], int k0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Window<MnMajor> window(halves[i], k0, stack.depth);
      RowLayout layout = stack.layout;
      layout.size = window.columns;
      start_rows<kThreads>(stage.halves[i], 0, window.rows, layout,
                           stack.values.at<T>(expert, window.row, window.column),
                           stack.values.strides[1]);
    }
  }

  __device__ __forceinline__ static Tile* prepare(Stage& stage, Memory&, const OrientedStack&,
                                                  int) {
    return stage.halves;
  }
};

/// A thread dequantises the very runs of 32 values that it copied, so it waits for no other.
template <class T, int Columns, int Depth, bool MnMajor>
struct QuantizedLoader {
  using Tile = HalfTile<T, Columns, Depth, MnMajor>;
  static constexpr int kRun = 32, kRuns = Columns * Depth / kRun;
  static constexpr int kAcross = (MnMajor ? Columns / 2 : Depth) / kRun;
  struct Stage {
    uint4 bytes[2][kRuns];
    float scales[kRuns];
  };
  /// One pair is written while slower threads still read the other.
  struct Memory {
    Tile halves[2][2];
  };

  /// Calls `body(run, half, row, column)` for each of this thread's runs.
  template <class Body>
  __device__ __forceinline__ static void for_own_runs(const Body& body) {
#pragma unroll
    for (int first = 0; first < kRuns; first += kThreads) {
      const int run = first + threadIdx.x, within = run % (kRuns / 2);
      if (run < kRuns) body(run, run / (kRuns / 2), within / kAcross, within % kAcross * kRun);
    }
  }

  __device__ __forceinline__ static void start(Stage& stage, const OrientedStack& stack, int expert,
                                               const Half (&halves)[2], int k0) {
    for_own_runs([&](int run, int half, int own_row, int own_column) {
      const Window<MnMajor> window(half ? halves[1] : halves[0], k0, stack.depth);
      const bool present = own_row < window.rows && own_column < window.columns;
      const int row = window.row + own_row, column = window.column + own_column;
      start_float_copy(stage.scales + run,
                       stack.scale.at<float>(expert, row, column >> stack.group_shift), present);
      const uint8_t* from = stack.values.at<uint8_t>(expert, row, 0);
      for (int piece = 0; piece < 2 - stack.nibbles; ++piece) {
        const int byte = (column >> stack.nibbles) + 16 * piece;
        if (stack.layout.aligned) {
          start_copy(&stage.bytes[piece][run], from + byte, present && byte < stack.layout.size);
        } else {
          stage.bytes[piece][run] = read_piece(present ? from : nullptr, byte, stack.layout);
        }
      }
    });
  }

  /// A byte goes into the low bits of a float whose last place is 1, which needs no conversion.
  __device__ __forceinline__ static float byte_of(uint32_t word, int byte, int zero) {
    return __uint_as_float(pick_bytes(word, 0x4b000000, 0x7440 + byte)) - (0x1p23f + zero);
  }

  /// Writes eight values from the words that hold them: one of 4 bits, or two of 8.
  template <bool Nibbles>
  __device__ __forceinline__ static void write_eight(T* to, const uint32_t* words, float scale) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = scale * (Nibbles ? byte_of(words[0] >> i % 2 * 4 & 0x0f0f0f0f, i / 2, 8)
                                   : byte_of(words[i / 4] ^ 0x80808080, i % 4, 128));
    }
#pragma unroll
    for (int i = 0; i < 8; i += kPieceWidth<T>) store_pairs<kPieceWidth<T>>(to + i, values + i);
  }

  __device__ __forceinline__ static Tile* prepare(Stage& stage, Memory& memory,
                                                  const OrientedStack& stack, int step) {
    Tile* halves = memory.halves[step % 2];
    for_own_runs([&](int run, int half, int row, int column) {
      T* to = halves[half].at(row, column);
      const float scale = stage.scales[run];
      for (int piece = 0; piece < 2 - stack.nibbles; ++piece, to += 16) {
        const uint4 bytes = stage.bytes[piece][run];
        const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
        if (stack.nibbles) {
#pragma unroll
          for (int i = 0; i < 4; ++i) write_eight<true>(to + 8 * i, words + i, scale);
        } else {
#pragma unroll
          for (int i = 0; i < 2; ++i) write_eight<false>(to + 8 * i, words + 2 * i, scale);
        }
      }
    });
    return halves;
  }
};

}  // namespace polykern::experts
