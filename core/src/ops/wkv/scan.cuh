// Joins the summaries of a row's chunks in one pass: within a tile through shared memory, and
// between tiles through posts in the workspace.
#pragma once

#include "ops/wkv/tiles.cuh"

namespace polykern::wkv {

/// The last of this many tiles passes on everything so far, and the others only their own part.
constexpr int kGroupTiles = 8;

/// Four floats in shared memory for each thread of a tile, or each channel of a group's tiles.
template <class Summary, int Rows>
struct alignas(16) Board {
  Summary cells[Rows][kTileChannels];

  __device__ Summary& operator[](int row) { return cells[row][threadIdx.x]; }

  /// Joins `count` rows, up to but not including `end`, onto `sum`. Each covers `steps` steps.
  template <class Join>
  __device__ Summary fold(Summary sum, int end, int count, int steps, const Join& join) {
#pragma unroll 1
    for (int row = greater(end - count, 0); row < end; ++row) sum = join(sum, (*this)[row], steps);
    return sum;
  }
};

/// A word of all ones is a NaN that no post holds, so each word shows by itself that it arrived.
constexpr uint32_t kNotPosted = ~0u;

template <class Summary>
__device__ void post(uint4* to, const Summary& summary) {
  uint32_t words[4];
  memcpy(words, &summary, sizeof words);
  for (uint32_t& word : words) word = lesser(word, kNotPosted - 1);
  gpu::store_relaxed(to, {words[0], words[1], words[2], words[3]});
}

template <class Summary>
__device__ Summary await_post(const uint4* from) {
  uint4 words;
  for (;; gpu::back_off()) {
    words = gpu::load_relaxed(from);
    if (greater(greater(words.x, words.y), greater(words.z, words.w)) != kNotPosted) break;
  }
  Summary summary;
  memcpy(&summary, &words, sizeof summary);
  return summary;
}

/// Returns the join of the summaries of the `reach` chunks before this one in scan order, where
/// this one is at `slot` in its tile. `own` lacks the `own_reach` chunks before it: 0 or `reach`.
///
/// A tile reads the posts of its group's earlier tiles and of the last group's end. That pattern
/// is fixed, so rounding is the same in every run, and only one tile in a group waits to post.
template <class Summary, class Join>
__device__ __forceinline__ Summary scan(const Tiling& tiling, const Chunk& chunk, int slot,
                                        const Summary& nothing, const Summary& own, int own_reach,
                                        int reach, const Join& join) {
  __shared__ Board<Summary, kTileChunks> chunks;
  __shared__ Board<Summary, kGroupTiles> tiles;
  chunks[slot] = own;
  __syncthreads();

  const int place = chunk.order % kGroupTiles;
  const bool posts = slot == kTileChunks - 1 && chunk.order + 1 < tiling.tiles;
  // With bad offsets the two reaches may disagree, and the tile must still post exactly once.
  const bool posts_late = place == kGroupTiles - 1 && own_reach > slot && reach > slot;
  uint4* own_post = tiling.posts + int64_t{chunk.ticket} * kTileChannels + threadIdx.x;
  const Summary nearby = chunks.fold(nothing, slot, reach, kChunkSteps, join);
  if (posts && !posts_late) {
    post(own_post, own_reach ? join(nearby, own, kChunkSteps) : own);
  }
  if (chunk.order == 0) return nearby;

  const int awaited = place + (chunk.order >= kGroupTiles);
  const int64_t tile_stride = int64_t{tiling.slabs.value} * tiling.rows.value * kTileChannels;
  for (int i = slot; i < awaited; i += kTileChunks) {
    tiles[i] = await_post<Summary>(own_post - (awaited - i) * tile_stride);
  }
  __syncthreads();
  if (reach <= slot) return nearby;

  const int tile_reach = (reach - slot + kTileChunks - 1) / kTileChunks;
  Summary sum = tiles.fold(nothing, awaited, tile_reach, kTileSteps, join);
  if (slot > 0) sum = join(sum, nearby, slot * kChunkSteps);
  if (posts && posts_late) post(own_post, join(sum, own, kChunkSteps));
  return sum;
}

}  // namespace polykern::wkv
