// Copies and MMAs for a block of four teams that all multiply by the same panels. With float16
// on Hopper, both run beside the teams' other work. Elsewhere they are tile.cuh's.
#pragma once

#include "gpu/arch/sm90/wgmma.cuh"
#include "gpu/tile/tile.cuh"

namespace polykern::gpu {

constexpr int kPanelTiles = kPanelColumns / kTile;

template <class T>
struct TeamPipeline {
  /// One thread prepares each stage's barrier, before the block syncs.
  __device__ __forceinline__ static void prepare(uint64_t&, int /*copies*/) {}
  __device__ __forceinline__ static void start_copy(void* to, const void* from, int bytes,
                                                    uint64_t&) {
    start_team_copy(to, from, bytes);
  }
  /// Follows `wait_for_copies` and a sync of the block. `use` counts the stage's earlier fills.
  __device__ __forceinline__ static void wait_for_stage(uint64_t&, int /*use*/) {}

  /// MMAs start between `begin` and `group`. Their accumulators are ready after `wait`. Tiles that
  /// they read or write must be pinned before `begin`, and again after `wait`.
  __device__ __forceinline__ static void begin() {}
  __device__ __forceinline__ static void group() {}
  __device__ __forceinline__ static void wait() {}
  template <class Element>
  __device__ __forceinline__ static void fence_operand(Tile<Element>&) {}

  /// acc[i] += left times the transpose of 16 columns of panels[first + i].
  template <int Count>
  __device__ __forceinline__ static void start_dots(Accumulator (&acc)[Count], const Tile<T>& tile,
                                                    Panel<T>* panels, int first, int column) {
    const Left<T> left(tile);
#pragma unroll
    for (int i = 0; i < Count; ++i)
      add_product<Read::transposed>(acc[i], left, panels[first + i], 0, column);
  }

  /// Four tiles of acc += left times panels[index].
  __device__ __forceinline__ static void start_row(Accumulator* acc, const Tile<T>& tile,
                                                   Panel<T>* panels, int index) {
    const Left<T> left(tile);
#pragma unroll
    for (int i = 0; i < kPanelTiles; ++i)
      add_product<Read::plain>(acc[i], left, panels[index], 0, i * kTile);
  }
};

#if POLYKERN_HOPPER
template <>
struct TeamPipeline<Float16> {
  __device__ __forceinline__ static void prepare(uint64_t& barrier, int copies) {
    hopper::mbarrier_init(barrier, copies);
  }
  __device__ __forceinline__ static void start_copy(void* to, const void* from, int bytes,
                                                    uint64_t& barrier) {
    hopper::start_bulk_copy(to, from, bytes, barrier);
  }
  __device__ __forceinline__ static void wait_for_stage(uint64_t& barrier, int use) {
    hopper::mbarrier_wait(barrier, use % 2);
  }

  __device__ __forceinline__ static void begin() { hopper::wgmma_fence(); }
  __device__ __forceinline__ static void group() { hopper::wgmma_commit(); }
  __device__ __forceinline__ static void wait() { hopper::wgmma_wait(); }
  template <class Element>
  __device__ __forceinline__ static void fence_operand(Tile<Element>& tile) {
    hopper::fence_operand(tile);
  }

  template <int Count>
  __device__ __forceinline__ static void start_dots(Accumulator (&acc)[Count],
                                                    const Tile<Float16>& tile,
                                                    SwizzledPanel* panels, int first, int column) {
    const int offset = first * sizeof *panels + column * sizeof(Float16);
    hopper::wgmma<Float16, Count>(acc, tile.words, hopper::Operand<false>::at(panels) + offset);
  }

  __device__ __forceinline__ static void start_row(Accumulator* acc, const Tile<Float16>& tile,
                                                   SwizzledPanel* panels, int index) {
    hopper::wgmma<Float16, kPanelTiles>(acc, tile.words,
                                        hopper::Operand<true>::at(panels) + index * sizeof *panels);
  }
};
#endif

}  // namespace polykern::gpu
