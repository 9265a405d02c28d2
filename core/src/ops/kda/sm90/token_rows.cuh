// How tokens lie in shared memory. Where their rows are interleaved, each of the four lanes that
// share a row of a tile gets a run of consecutive tokens as its columns, and can follow a channel
// through them on its own.
#pragma once

#include "ops/kda/sm90/job.cuh"

namespace polykern::kda::sm90 {

template <int Rows>
struct Interleaved {
  static constexpr int kRows = Rows, kRun = Rows / 4;

  POLYKERN_INLINE static constexpr int token(int row) {
    return row / 2 % 4 * kRun + row / 8 * 2 + row % 2;
  }
  /// Of token `t` of this lane's run.
  __device__ __forceinline__ static int own_row(int t) {
    return tile_lane() % 4 * 2 + t / 2 * 8 + t % 2;
  }
  __device__ __forceinline__ static int first_token() { return tile_lane() % 4 * kRun; }
};

template <int Rows>
struct InOrder {
  static constexpr int kRows = Rows;

  POLYKERN_INLINE static constexpr int token(int row) { return row; }
};

template <int Rows, int Columns>
using Matrix = hopper::Panels<BFloat16, Rows, Columns>;

/// With its middle blocks swapped.
__device__ __forceinline__ Part flipped(const Part& tile) {
  return {{tile.words[0], tile.words[2], tile.words[1], tile.words[3]}};
}

#if POLYKERN_HOPPER

/// The piece of a panel's row whose number differs from this one's in these bits.
template <class T>
__device__ __forceinline__ T* beside(T* piece, int bits) {
  return static_cast<T*>(hopper::shared_pointer(hopper::shared_address(piece) ^ bits * 16));
}

/// This lane's run in one channel of floats, which it starts at `first` in a panel.
template <int Count, class Body>
__device__ __forceinline__ void for_each_float(float* first, const Body& body) {
  float* const second = beside(first, 1) + hopper::kPanelRowBytes / sizeof(float);
#pragma unroll
  for (int t = 0; t < Count; ++t)
    body(t, (t % 2 ? second : first)[t / 2 * 2 * hopper::kPanelRowBytes]);
}

/// A thread's share of a matrix whose rows have `Across` pieces of 16 bytes: one piece in rows that
/// are a multiple of 8 apart, and so have the same swizzle.
template <class Order, int Threads, int Across>
struct RowPieces {
  static constexpr int kDown = Threads / Across;
  static_assert(kDown % 8 == 0);

  __device__ __forceinline__ static int row() { return threadIdx.x % Threads / Across; }
  __device__ __forceinline__ static int piece() { return threadIdx.x % Across; }
  __device__ __forceinline__ static int token() { return Order::token(row()); }

  /// This thread's first piece, of a head's tokens from `step` on.
  __device__ __forceinline__ static char* in(const Strided<4>& tensor, int64_t batch_row,
                                             int64_t step, int head, int bytes = 2) {
    return static_cast<char*>(tensor.data) + 16 * piece() +
           tensor.offset(batch_row, step + token(), head, 0) * bytes;
  }

  /// Both addresses are of this thread's first piece. Zeros stand past `tokens`.
  template <int RowBytes = hopper::kPanelRowBytes>
  __device__ __forceinline__ static void fetch(void* shared, const char* global, int pitch,
                                               int tokens) {
#pragma unroll
    for (int down = 0; down < Order::kRows; down += kDown) {
      const int later = Order::token(down);
      hopper::start_row_copy(static_cast<char*>(shared) + down * RowBytes,
                             moved(global, later, pitch), token() + later < tokens);
    }
  }

  __device__ __forceinline__ static void store(const void* shared, char* global, int pitch,
                                               int tokens) {
    // Loads come in batches, since each takes long beside the wgmmas.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int top = 0; top < Order::kRows; top += kBatch * kDown) {
      uint4 pieces[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        pieces[i] =
            static_cast<const uint4*>(shared)[(top + i * kDown) * hopper::kPanelRowBytes / 16];
      sync_wave();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int later = Order::token(top) + Order::token(i * kDown);
        if (token() + later < tokens)
          *reinterpret_cast<uint4*>(moved(global, later, pitch)) = pieces[i];
      }
    }
  }
};

// A tile with a row for each of 8 channels has eight tokens of each lane's run. Lane i passes those
// channels' address in row i of the 32.

__device__ __forceinline__ Part load_run(const void* own_row) {
  Part run;
  load_matrix<true>(run.words, [&](int) { return own_row; });
  return run;
}

__device__ __forceinline__ void load_run(const void* own_row, float* values) {
  unpack_pairs(true, load_run(own_row).words, values);
}

__device__ __forceinline__ void store_run(void* own_row, const float* values) {
  TileWords words;
  pack_pairs(true, values, words);
  hopper::store_transposed_matrix(own_row, words);
}

__device__ __forceinline__ void store_split_run(void* high, void* low, const Accumulator& run) {
  const SplitTile parts = SplitTile::of(run);
  hopper::store_transposed_matrix(high, parts.high.words);
  hopper::store_transposed_matrix(low, parts.low.words);
}

#endif

}  // namespace polykern::kda::sm90
