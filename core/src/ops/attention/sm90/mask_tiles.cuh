// A mask, packed into the tiles of one kernel. Each consumer thread finds its part of a tile in the
// order of its accumulators, whatever the mask's strides are, and the producer learns which tiles
// it can skip.
#pragma once

#include "ops/attention/gpu/schedule.cuh"
#include "ops/attention/sm90/forms.cuh"

namespace polykern::attention {

/// The tiles along one job's rows. Without a mask, all are live and clear.
struct MaskRow {
  /// Of 32 tiles. A tile is live if some head keeps a score in it, and mixed unless the mask leaves
  /// all its scores as they are.
  struct alignas(8) Flags {
    uint32_t live, mixed;
  };

  const Flags* flags = nullptr;
  const char* tiles;
  int64_t head_pitch, pitch;
  bool skips;

  /// Null if the tile is clear.
  __device__ __forceinline__ const char* data(int head, int tile) const {
    if (!flags || !(flags[tile / 32].mixed >> tile % 32 & 1)) return nullptr;
    return tiles + head * head_pitch + tile * pitch;
  }

  __device__ __forceinline__ int count(Range range) const {
    if (!flags || !skips) return range.end - range.begin;
    int sum = 0;
#pragma unroll 1
    for (int first = range.begin; first < range.end; first = (first | 31) + 1) {
      const uint32_t live = flags[first / 32].live >> first % 32;
      sum += __popc(live << greater(32 - (range.end - first), 0));
    }
    return sum;
  }

  // The nearest live tile from this one on, or back. There must be one.

  __device__ __forceinline__ int next(int tile) const {
    for (; flags && skips; tile = (tile | 31) + 1) {
      if (const uint32_t live = flags[tile / 32].live >> tile % 32) return tile + __ffs(live) - 1;
    }
    return tile;
  }
  __device__ __forceinline__ int previous(int tile) const {
    for (; flags && skips; tile = (tile & ~31) - 1) {
      if (const uint32_t live = flags[tile / 32].live << 31 - tile % 32) return tile - __clz(live);
    }
    return tile;
  }
};

/// Tiles of keys count from the first one that is present.
struct MaskTiles {
  /// For each thread: two words of bits, or for each strip of 16 columns, eight numbers in q's
  /// dtype or in float32.
  enum Encoding { kBits, kHalves, kFloats };

  struct Shape {
    int columns;
    bool keys_down;
    int64_t packing = 1;  ///< As in `QueryJobs`.
  };

  Shape shape;
  Encoding encoding;
  int tile_bytes;
  /// Rows of the batch, heads, and tiles down and across. It is 1 where the mask repeats.
  int64_t extents[4];
  int words;  ///< Of flags, for each row of tiles.
  MaskRow::Flags* flags = nullptr;
  char* tiles;

  /// Queues the packing, if there is a mask and the workspace does not only count.
  MaskTiles(const Inputs& in, const Shape& shape, const Context& context, Workspace& workspace);

  __device__ __forceinline__ MaskRow row(int batch_row, int down, bool skips = true) const {
    if (!flags) return {};
    const int64_t own = extents[0] > 1 ? batch_row : 0, tile = extents[2] > 1 ? down : 0;
    const int64_t row_bytes = extents[3] * tile_bytes;
    return {flags + (own * extents[2] + tile) * words,
            tiles + (own * extents[1] * extents[2] + tile) * row_bytes,
            extents[1] > 1 ? extents[2] * row_bytes : 0, extents[3] > 1 ? tile_bytes : 0, skips};
  }
};

}  // namespace polykern::attention
