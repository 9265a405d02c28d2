// Where the backward pass keeps gradients in float32 between its kernels.
#pragma once

#include "gpu/tile/tile.cuh"

namespace polykern::attention {

/// A tile, as its team holds it.
struct alignas(16) StoredAccumulator {
  gpu::Pack<float, 4> halves[2][gpu::kTileLanes];

  __device__ __forceinline__ gpu::Accumulator load() const {
    gpu::Accumulator acc;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      gpu::Pack<float, 4>(halves[i][gpu::tile_lane()]).unpack(acc.x + 4 * i);
    return acc;
  }

  __device__ __forceinline__ void store(const gpu::Accumulator& acc) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      halves[i][gpu::tile_lane()] = gpu::Pack<float, 4>::of(acc.x + 4 * i);
  }
};

/// Rows of tiles, in planes that hold one atomic addition from each of a row's four lanes. So a
/// team's additions are contiguous, though a sequence may start at any row.
struct RowSums {
  static constexpr int kPlaneFloats = 4 * gpu::kAtomicFloats, kPlanes = gpu::kTile / kPlaneFloats;
  using Pack = gpu::Pack<float, gpu::kAtomicFloats>;

  float* data;
  int64_t rows;

  /// `tile` counts the columns of tiles.
  __device__ __forceinline__ float* at(int64_t tile, int64_t row) const {
    return data + (tile * kPlanes * rows + row) * kPlaneFloats;
  }

  // These take the `count` rows from `row` on, or 16 if there are more.

  __device__ __forceinline__ void add(int64_t tile, int64_t row, int count,
                                      gpu::Accumulator acc) const {
    for_each(tile, row, count, acc, [](float* to, float* x) { gpu::add_atomically(to, x); });
  }
  __device__ __forceinline__ void store(int64_t tile, int64_t row, int count,
                                        gpu::Accumulator acc) const {
    for_each(tile, row, count, acc, [](float* to, float* x) { Pack::of(x).store(to); });
  }
  __device__ __forceinline__ gpu::Accumulator load(int64_t tile, int64_t row, int count) const {
    gpu::Accumulator acc = {};
    for_each(tile, row, count, acc, [](float* from, float* x) { Pack::load(from).unpack(x); });
    return acc;
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each(int64_t tile, int64_t row, int count,
                                           gpu::Accumulator& acc, const Body& body) const {
    float* const own = at(tile, row) + gpu::tile_lane() * gpu::kAtomicFloats;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (count < gpu::kTile && gpu::tile_row(2 * half) >= count) continue;
      float* const x = acc.x + 2 * half;
      float four[] = {x[0], x[1], x[4], x[5]};
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane)
        body(own + (plane * rows + 8 * half) * kPlaneFloats, four + plane * gpu::kAtomicFloats);
      x[0] = four[0], x[1] = four[1], x[4] = four[2], x[5] = four[3];
    }
  }
};

}  // namespace polykern::attention
