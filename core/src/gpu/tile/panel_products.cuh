// MMAs for four teams that all multiply by the same panels of bfloat16. On Hopper they are wgmmas,
// which run beside the teams' other work. Elsewhere they are tile.cuh's.
#pragma once

#include "gpu/arch/sm90/wgmma.cuh"
#include "gpu/tile/split.cuh"

namespace polykern::gpu {

/// Rows of 128 bytes in the swizzle that wgmma reads. It starts at a multiple of 1024 bytes.
struct alignas(16) ShortPanel {
  BFloat16 rows[kTile][kPanelColumns];

  __device__ __forceinline__ BFloat16* at(int row, int column) {
    return &rows[row][column ^ (row & 7) * 8];
  }
};

/// MMAs start between `begin` and `group`, and their accumulators are ready after `wait`. Tiles
/// that they read or write must be pinned before `begin`, and again after `wait`.
struct PanelProducts {
  static constexpr int kTiles = kPanelColumns / kTile;

#if POLYKERN_HOPPER
  /// Each thread that has written to a panel calls this, before it tells the readers.
  __device__ __forceinline__ static void publish() { hopper::fence_async_proxy(); }
  __device__ __forceinline__ static void begin() { hopper::wgmma_fence(); }
  __device__ __forceinline__ static void group() { hopper::wgmma_commit(); }
  /// For all groups but the newest `Pending`.
  template <int Pending = 0>
  __device__ __forceinline__ static void wait() {
    hopper::wgmma_wait<Pending>();
  }
  template <class Tiles>
  __device__ __forceinline__ static void pin(Tiles& tiles) {
    hopper::fence_operand(tiles);
  }

  /// acc[i] += left times the transpose of 16 columns of panels[first + i], or = unless `add`.
  template <int Count>
  __device__ __forceinline__ static void start_dots(Accumulator (&acc)[Count], const Part& left,
                                                    ShortPanel* panels, int first, int column,
                                                    bool add) {
    const int offset = first * sizeof *panels + column * sizeof(BFloat16);
    hopper::wgmma<BFloat16, Count>(acc, left.words, hopper::Operand<false>::at(panels) + offset,
                                   add);
  }

  /// Four tiles of acc += left times panels[index].
  __device__ __forceinline__ static void start_row(Accumulator* acc, const Part& left,
                                                   ShortPanel* panels, int index) {
    hopper::wgmma<BFloat16, kTiles>(acc, left.words,
                                    hopper::Operand<true>::at(panels) + index * sizeof *panels);
  }
#else
  __device__ __forceinline__ static void publish() {}
  __device__ __forceinline__ static void begin() {}
  __device__ __forceinline__ static void group() {}
  template <int Pending = 0>
  __device__ __forceinline__ static void wait() {}
  template <class Tiles>
  __device__ __forceinline__ static void pin(Tiles&) {}

  template <int Count>
  __device__ __forceinline__ static void start_dots(Accumulator (&acc)[Count], const Part& left,
                                                    ShortPanel* panels, int first, int column,
                                                    bool add) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!add) acc[i] = {};
      multiply_add(acc[i], left, Part::load<Read::transposed, true>(panels[first + i], 0, column));
    }
  }

  __device__ __forceinline__ static void start_row(Accumulator* acc, const Part& left,
                                                   ShortPanel* panels, int index) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      multiply_add(acc[i], left, Part::load<Read::plain, true>(panels[index], 0, i * kTile));
  }
#endif

  __device__ __forceinline__ static void pin(SplitTile& tile) { pin(tile.high), pin(tile.low); }
};

}  // namespace polykern::gpu
